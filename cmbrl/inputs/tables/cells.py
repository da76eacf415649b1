from cmbrl.io.cells import *  # noqa  # TEMPORARY
from cmbrl.io.cells import quote_first as first_cell  # noqa  # TEMPORARY
