from cmbrl.learners.base import *  # noqa: F403  # TEMPORARY
