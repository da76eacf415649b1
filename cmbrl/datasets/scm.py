from cmbrl.datasets.synthetic import *  # noqa: F403  # TEMPORARY
