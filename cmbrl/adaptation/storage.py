"""What a model stores for a new domain: the audit's summaries, and the steps of adaptation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cmbrl.adaptation.label_shift import LabelShift
from cmbrl.adaptation.levels import ClassLevels, NumberLevels
from cmbrl.adaptation.recalibration import Recalibration
from cmbrl.adaptation.refinement import Refinement
from cmbrl.adaptation.relearning import LikelihoodRatio, Relearning
from cmbrl.adaptation.repairs import Repair
from cmbrl.adaptation.shortcut import ShortcutModel, SuspectCorrelations
from cmbrl.adaptation.step import Step
from cmbrl.adaptation.validation import AdaptationValidation, ValidatedStep
from cmbrl.audit.expectations import Expectations
from cmbrl.audit.novelty import Novelty
from cmbrl.inputs.profile import PROFILE_CLASSES
from cmbrl.learners.base import Networks
from cmbrl.learners.boosting import Trees
from cmbrl.nn.mlp import MLP
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.utils.calibration import Line


@dataclass(frozen=True)
class StepDecision:
    """A row of `adaptation_`."""

    step: str
    taken: bool
    gain: float | None
    """The share by which the step lowered the error on left-out training domains."""
    reason: str


@dataclass(frozen=True)
class Adaptation:
    """What `adapt` saw, and what it changed in a model."""

    rows: int
    labels: int
    decisions: list[StepDecision]
    repairs: list[Repair]
    steps: list[Step]
    """The other steps that were taken, fitted and in order."""
    yields: dict[str, float | None] | None = None
    """The sensitivity, specificity and predictive values at the threshold, if there is one."""

    @property
    def ignored(self) -> set[int]:
        """The columns that are never read."""
        return {i for repair in self.repairs if repair.code is None for i in repair.columns}

    @property
    def relearnt(self) -> list[ShortcutModel]:
        return [step.shortcut for step in self.steps if isinstance(step, Relearning)]


STORED_CLASSES = (
    *(Expectations, Novelty, *PROFILE_CLASSES),
    *(AdaptationValidation, ValidatedStep, Adaptation, StepDecision),
    *(Repair, LabelShift, Relearning, Recalibration, Refinement, Line, LikelihoodRatio),
    *(ClassLevels, NumberLevels, ShortcutModel, SuspectCorrelations, Trees, Networks, MLP),
)


def save_deployment(folder: Path, **parts: Any) -> None:
    save_parts(folder, "deployment", **parts)


def load_deployment(folder: Path) -> dict[str, Any]:
    """Read the parts by their names."""
    return load_parts(folder, "deployment", STORED_CLASSES)
