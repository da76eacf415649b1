"""What adaptation changed in a model. Each row is still predicted alone, whatever its batch."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from cmbrl.adaptation.calibration import Line
from cmbrl.adaptation.refinement import Refinement
from cmbrl.adaptation.shortcut import ShortcutModel
from cmbrl.adaptation.tilt import Tilt
from cmbrl.inputs.dataset import Array
from cmbrl.utils.outputs import as_array

STEP_FIELDS = ("step", "taken", "gain", "reason")


@dataclass(frozen=True)
class Step:
    """One line of the account that the user reads."""

    step: str
    taken: bool
    gain: float | None
    """The share by which it lowered the error in the rehearsal."""
    reason: str


@dataclass(frozen=True)
class Repair:
    """Replaces the cells of a broken column by their regression on the sound columns."""

    name: str
    columns: list[int]
    code: float | None
    """The scaled value of the cells that are broken. None if all are."""
    weights: Array | None = None
    """(all columns, these). Without them, a cell gets the training mean."""

    def __call__(self, x: Tensor) -> Tensor:
        own = x[:, self.columns]
        filled = own * 0 if self.weights is None else x @ torch.from_numpy(self.weights)
        if self.code is not None:
            filled = torch.where(own[:, :1] == self.code, filled, own)
        return x.index_copy(1, torch.tensor(self.columns), filled)


@dataclass(frozen=True)
class Adaptation:
    rows: int
    labels: int
    steps: list[Step] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)
    tilt: Tilt | None = None
    relations: list[float] = field(default_factory=list)
    """Those of the suspects in the new domain, which a later audit expects if they are in use."""
    lines: list[Line] = field(default_factory=list)
    """For the class rate or level, and then for the labels."""
    refinement: Refinement | None = None
    threshold: float | None = None
    """The probability of the second class from which it is predicted."""

    @property
    def ignored(self) -> set[int]:
        """The columns that are never read."""
        return {i for repair in self.repairs if repair.code is None for i in repair.columns}

    def repaired(self, x: Tensor) -> Tensor:
        for repair in self.repairs:
            x = repair(x)
        return x

    def outputs(
        self, output: Tensor, inputs: Tensor, z: Tensor, shortcut: ShortcutModel | None
    ) -> Tensor:
        """Adapt the predictor's outputs, given its inputs and all the latents."""
        found, seen = as_array(output), as_array(inputs)
        if self.tilt is not None and shortcut is not None:
            values = shortcut.values(as_array(z))
            features = shortcut.features(values)
            evidence = self.tilt(np.hstack([features, values]))
            found = shortcut.levels.updated(shortcut.stable(found, features), evidence)
            seen = np.hstack([seen, values])
        for line in self.lines:
            found = line(found)
        if self.refinement is not None:
            found = found + self.refinement(seen)
        return torch.from_numpy(found).float()
