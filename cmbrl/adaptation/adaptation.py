"""What adaptation changed in a model. Each row is still predicted alone, whatever its batch."""

from dataclasses import dataclass

from cmbrl.adaptation.relearning import Relearning
from cmbrl.adaptation.repairs import Repair
from cmbrl.adaptation.shortcut import ShortcutModel
from cmbrl.adaptation.step import Step


@dataclass(frozen=True)
class Decision:
    """One line of the account that the user reads."""

    step: str
    taken: bool
    gain: float | None
    """The share by which it lowered the error in the rehearsal."""
    reason: str


@dataclass(frozen=True)
class Adaptation:
    rows: int
    labels: int
    decisions: list[Decision]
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
