from cmbrl.model.explanation import *  # noqa: F403  # TEMPORARY
