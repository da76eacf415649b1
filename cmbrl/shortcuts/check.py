from cmbrl.shortcuts.slopes import *  # noqa: F403  # TEMPORARY
