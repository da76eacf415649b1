from cmbrl.io.arrays import *  # noqa  # TEMPORARY
from cmbrl.io.cells import to_strings as to_strings  # TEMPORARY
