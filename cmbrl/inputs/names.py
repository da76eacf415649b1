from cmbrl.io.cells import *  # noqa  # TEMPORARY
