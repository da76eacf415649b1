from cmbrl.nn.optimizers import *  # noqa: F403  # TEMPORARY
