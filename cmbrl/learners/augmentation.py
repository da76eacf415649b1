from cmbrl.learners.network import *  # noqa: F403  # TEMPORARY
