from cmbrl.inputs.roles import *  # noqa  # TEMPORARY
from cmbrl.inputs.roles import MISSING_SUBGROUP as EMPTY  # noqa  # TEMPORARY
