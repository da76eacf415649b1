from cmbrl.datasets.files import *  # noqa: F403  # TEMPORARY
