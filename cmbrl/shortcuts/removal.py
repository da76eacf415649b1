from cmbrl.shortcuts.search import *  # noqa: F403  # TEMPORARY
