from cmbrl.inputs.arrays.reader import *  # noqa  # TEMPORARY
