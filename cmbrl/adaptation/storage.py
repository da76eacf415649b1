"""The record `deployment` of a model: what the audit and adaptation need, and what they changed."""

from pathlib import Path
from typing import Any

from cmbrl.adaptation.adaptation import Adaptation, Decision
from cmbrl.adaptation.calibration import Line, Recalibration
from cmbrl.adaptation.levels import ClassLevels, NumberLevels
from cmbrl.adaptation.rates import ClassRate
from cmbrl.adaptation.refinement import Refinement
from cmbrl.adaptation.rehearsal import Rehearsal, Rehearsed
from cmbrl.adaptation.relearning import Relearning, Tilt
from cmbrl.adaptation.repairs import Repair
from cmbrl.adaptation.shortcut import ShortcutModel, Suspect
from cmbrl.audit.expectations import Expectations
from cmbrl.audit.novelty import Novelty
from cmbrl.inputs.profile import PROFILE_CLASSES
from cmbrl.learners.boosting import Trees
from cmbrl.learners.network import Networks
from cmbrl.nn.mlp import MLP
from cmbrl.storage.parts import load_parts, save_parts

RECORD = "deployment"
_CLASSES = (
    *(Expectations, Novelty, *PROFILE_CLASSES, Rehearsal, Rehearsed, Adaptation, Decision),
    *(Repair, ClassRate, Relearning, Recalibration, Refinement),
    *(ClassLevels, NumberLevels, ShortcutModel, Suspect, Trees, Networks, MLP, Tilt, Line),
)


def save_deployment(folder: Path, **parts: Any) -> None:
    save_parts(folder, RECORD, **parts)


def load_deployment(folder: Path) -> dict[str, Any]:
    """Read the parts by their names."""
    return load_parts(folder, RECORD, _CLASSES)
