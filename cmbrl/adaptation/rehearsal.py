from cmbrl.adaptation.validation import AdaptationValidation as Rehearsal  # noqa  # TEMPORARY
from cmbrl.adaptation.validation import validate_adaptation as rehearse  # noqa  # TEMPORARY
