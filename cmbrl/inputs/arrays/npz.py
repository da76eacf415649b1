from cmbrl.io.arrays import *  # noqa  # TEMPORARY
