from cmbrl.blanket.conditionals import *  # noqa: F403  # TEMPORARY
