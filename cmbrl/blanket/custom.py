from cmbrl.blanket.evidence import *  # noqa: F403  # TEMPORARY
