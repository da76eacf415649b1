from cmbrl.inputs.scaler import *  # noqa: F403  # TEMPORARY
