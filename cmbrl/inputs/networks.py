from cmbrl.inputs.hub import *  # noqa: F403  # TEMPORARY
