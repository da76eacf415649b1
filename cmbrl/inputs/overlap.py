from cmbrl.inputs.hashing import *  # noqa  # TEMPORARY
from cmbrl.inputs.splits import unseen_rows as unseen_rows  # TEMPORARY
