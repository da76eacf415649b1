from cmbrl.datasets.sources import *  # noqa: F403  # TEMPORARY
