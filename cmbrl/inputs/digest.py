from cmbrl.inputs.hashing import *  # noqa  # TEMPORARY
