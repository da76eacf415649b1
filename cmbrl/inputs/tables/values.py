from cmbrl.inputs.roles import *  # noqa  # TEMPORARY
from cmbrl.inputs.roles import read_numbers as read_weights  # noqa  # TEMPORARY
