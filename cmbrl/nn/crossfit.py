from cmbrl.nn.training import *  # noqa: F403  # TEMPORARY
