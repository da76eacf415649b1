from cmbrl.blanket.phase import *  # noqa: F403  # TEMPORARY
