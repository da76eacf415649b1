"""What a model stores for a new domain: the audit's summaries, and the steps of adaptation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cmbrl.adaptation.label_shift import ClassLevels, LabelShift
from cmbrl.adaptation.refinement import Refinement
from cmbrl.adaptation.relearning import NumberLevels, Relearning, ShortcutModel, SuspectCorrelations
from cmbrl.adaptation.step import Recalibration, Step
from cmbrl.adaptation.validation import ValidatedStep
from cmbrl.audit.expectations import Expectations, Novelty
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.profile import PROFILE_CLASSES
from cmbrl.learners.base import Networks
from cmbrl.learners.boosting import Trees
from cmbrl.nn.mlp import MLP
from cmbrl.utils.calibration import Line


@dataclass(frozen=True)
class Repair:
    """Reads a broken column, or those of its cells that hold a code, as empty."""

    columns: list[int]
    code: float | None = None
    """The scaled value of the cells that are broken. None if all are."""
    weights: Array | None = None
    """(all columns, these): imputes the cells from the other columns. None takes their mean."""

    def __call__(self, x: Tensor) -> Tensor:
        own = x[:, self.columns]
        filled = own * 0 if self.weights is None else x @ torch.from_numpy(self.weights)
        if self.code is not None:
            filled = torch.where(own[:, :1] == self.code, filled, own)
        return x.index_copy(1, torch.tensor(self.columns), filled)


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
    *(ValidatedStep, Adaptation, StepDecision),
    *(Repair, LabelShift, Relearning, Recalibration, Refinement, Line),
    *(ClassLevels, NumberLevels, ShortcutModel, SuspectCorrelations, Trees, Networks, MLP),
)
