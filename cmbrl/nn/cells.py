from cmbrl.nn.strata import *  # noqa: F403  # TEMPORARY
