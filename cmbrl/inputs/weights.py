from cmbrl.inputs.dataset import *  # noqa  # TEMPORARY
from cmbrl.inputs.dataset import normalised_weights as normalised  # noqa  # TEMPORARY
