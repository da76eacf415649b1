"""The fitted predictor of Phase III, with what its check and its search for shortcuts found."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor

from cmbrl.learners.choice import ENSEMBLES
from cmbrl.learners.protocol import Ensemble
from cmbrl.nn.crossfit import Curve
from cmbrl.shortcuts.axes import Projection
from cmbrl.shortcuts.check import Check
from cmbrl.shortcuts.findings import Finding
from cmbrl.storage.records import Json, Trust, read_record, write_record

Status = Literal["invariant", "corrected", "differs", "inconclusive"]


@dataclass(frozen=True)
class Predictor:
    ensemble: Ensemble
    reads: list[int]
    """The positions in the blanket of the ensemble's inputs. It reads nothing else."""
    axes: Tensor
    """(blanket, axes): the directions that were found to shift between domains."""
    intercept: Tensor
    """Added to the ensemble's outputs. It restores the class frequencies that an offset took."""
    curves: dict[str, Curve]
    status: Status = "inconclusive"
    p_value: float | None = None
    """Of the plain predictor: the smaller of its check's and its most suspect column's."""
    before: Check | None = None
    after: Check | None = None
    """The check of the corrected predictor, if one was tried, whether or not it was kept."""
    left_out: list[int] = field(default_factory=list)
    """The positions in the blanket of the columns that were removed as shortcuts."""
    notes: list[str] = field(default_factory=list)
    blanket: list[int] | None = None
    """The latents of Phase II's blanket, and any more that the learner needed."""
    moves: Tensor | None = None
    """With the axes it makes the `Projection` that takes a direction out of the inputs."""
    findings: list[Finding] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    """The training domains that had no part in the check."""

    def inputs(self, z: Tensor) -> Tensor:
        """Take the shortcuts out of the blanket's latents, as the ensemble needs them."""
        if self.moves is not None:
            z = Projection(self.axes, self.moves)(z)
        return z[:, self.reads]

    def outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        """Compute logits, or a standardised y, from the blanket's latents."""
        return self.ensemble.outputs(self.inputs(z), fold) + self.intercept

    def save(self, folder: Path, name: str = "predictor") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        own, tensors = self.ensemble.save(folder / name)
        fields = {key: value for key, value in vars(self).items() if not isinstance(value, Tensor)}
        fields |= {key: fields[key] and asdict(fields[key]) for key in ("before", "after")}
        fields["ensemble"] = {"kind": self.ensemble.kind, **own}
        fields["findings"] = [asdict(finding) for finding in self.findings]
        tensors |= {key: value for key, value in vars(self).items() if isinstance(value, Tensor)}
        write_record(folder, name, fields, tensors)

    @classmethod
    def load(cls, folder: Path, trust: Trust, name: str = "predictor") -> Self:
        """Read what `save` wrote.

        In format version 1 the ensemble is a network, which reads the whole blanket.
        """
        fields, tensors = read_record(folder, name)
        fields |= {key: _check(fields[key]) for key in ("before", "after")}
        fields["findings"] = [Finding(**finding) for finding in fields.get("findings", [])]
        fields["moves"] = tensors.get("moves")
        fields.setdefault("reads", list(range(len(tensors["axes"]))))
        own = fields.pop("ensemble", {"kind": "network"})
        ensemble = ENSEMBLES[own.pop("kind")].load(folder / name, own, tensors, trust)
        intercept = tensors.get("intercept", torch.zeros(1))
        return cls(ensemble, axes=tensors["axes"], intercept=intercept, **fields)


def _check(stored: Json | None) -> Check | None:
    """Format version 1 has one more field, which nothing reads."""
    return Check(**{k: v for k, v in stored.items() if k != "loss_spread"}) if stored else None
