from cmbrl.datasets.mnist import *  # noqa: F403  # TEMPORARY
