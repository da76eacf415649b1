from cmbrl.inputs.splits import *  # noqa  # TEMPORARY
from cmbrl.inputs.target import fit_labels as fit_labels, fit_target as fit_target  # TEMPORARY
