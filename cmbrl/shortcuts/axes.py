from cmbrl.shortcuts.remedy import *  # noqa: F403  # TEMPORARY
