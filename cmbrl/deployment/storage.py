"""The record `deployment` of a model: what the audit and adaptation need, and what they changed."""

from pathlib import Path
from typing import Any

from cmbrl.deployment.adaptation import Adaptation, Repair, Step
from cmbrl.deployment.calibration import Line
from cmbrl.deployment.expectations import Expectations
from cmbrl.deployment.levels import ClassLevels, NumberLevels
from cmbrl.deployment.novelty import Novelty
from cmbrl.deployment.rates import Classes
from cmbrl.deployment.refinement import Refinement
from cmbrl.deployment.rehearsal import Gains, Rehearsal
from cmbrl.deployment.shortcut import ShortcutModel, Suspect
from cmbrl.deployment.tilt import Tilt
from cmbrl.inputs.profile import PROFILE_CLASSES
from cmbrl.learners.boosting import Trees
from cmbrl.learners.network import Networks
from cmbrl.records import load_parts, save_parts

RECORD = "deployment"
_CLASSES = (
    *(Expectations, Novelty, *PROFILE_CLASSES),
    *(
        Rehearsal,
        Gains,
        Classes,
        ClassLevels,
        NumberLevels,
        ShortcutModel,
        Suspect,
        Trees,
        Networks,
    ),
    *(Adaptation, Step, Repair, Tilt, Line, Refinement),
)


def save_deployment(folder: Path, **parts: Any) -> None:
    save_parts(folder, RECORD, **parts)


def load_deployment(folder: Path) -> dict[str, Any]:
    """Read the parts by their names. Format version 1 has none."""
    return load_parts(folder, RECORD, _CLASSES)
