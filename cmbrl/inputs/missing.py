from cmbrl.inputs.inspection import *  # noqa  # TEMPORARY
