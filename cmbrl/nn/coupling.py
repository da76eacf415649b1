from cmbrl.nn.coupled_prior import *  # noqa: F403  # TEMPORARY
