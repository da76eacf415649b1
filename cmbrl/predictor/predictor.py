"""The fitted predictor of Phase III, with what its check and its search for shortcuts found."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from cmbrl.learners.base import CrossValidated, Ensemble, Networks
from cmbrl.learners.boosting import Trees
from cmbrl.learners.objectives.causal import Transported
from cmbrl.learners.objectives.context import InContext
from cmbrl.learners.wrapped import Estimators
from cmbrl.nn.mlp import MLP
from cmbrl.nn.training import Curve
from cmbrl.predictor.blend import Blend, Mixture
from cmbrl.shortcuts.findings import Finding
from cmbrl.shortcuts.reliance import ExplainedPart, Reliance
from cmbrl.shortcuts.remedy import Projection, Remedy
from cmbrl.shortcuts.slopes import Check
from cmbrl.storage.parts import Record

Status = Literal["invariant", "corrected", "differs", "inconclusive"]
_ENSEMBLES = (Blend, Estimators, InContext, Mixture, MLP, Networks, Transported, Trees)
_STORED = (*_ENSEMBLES, Check, ExplainedPart, Finding, Projection, Reliance)


@dataclass(frozen=True)
class Predictor:
    ensemble: Ensemble
    reads: list[int]
    """The positions in the blanket of the ensemble's inputs. It reads nothing else."""
    axes: Tensor
    """(blanket, axes): the directions along which shortcuts lie."""
    intercept: Tensor
    """Added to the ensemble's outputs. It restores the class frequencies that weights changed."""
    curves: dict[str, Curve]
    status: Status = "inconclusive"
    p_value: float | None = None
    """Of the plain predictor: the smaller of its check's and its most suspect column's."""
    before: Check | None = None
    after: Check | None = None
    """The check of the corrected predictor."""
    left_out: list[int] = field(default_factory=list)
    """The positions in the blanket of the columns that were removed as shortcuts."""
    notes: list[str] = field(default_factory=list)
    blanket: list[int] = field(default_factory=list)
    """The latents that it takes: Phase II's blanket, the label scores, and any more it needed."""
    moves: Tensor | None = None
    """With the axes it makes the `Projection` that takes a direction out of the inputs."""
    findings: list[Finding] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    """The training domains that had no part in the check."""
    reliance: dict[str, Reliance] = field(default_factory=dict)
    """What is left of each nuisance, by its name."""
    erasure: Projection | ExplainedPart | None = None
    """Takes out of the latents what weights kept the ensemble from using."""

    @classmethod
    def of(cls, fit: CrossValidated, reads: list[int], remedy: Remedy, intercept: Tensor) -> Self:
        """Number the latents by their positions among those that are read or taken out."""
        projection, moves = remedy.projection, None
        blanket = sorted({*reads, *remedy.dropped, *(projection.columns if projection else [])})
        reads, left_out = ([blanket.index(i) for i in own] for own in (reads, remedy.dropped))
        axes = torch.eye(len(blanket))[:, left_out]
        if directions := [*([projection.axes] if projection else []), *remedy.axes]:
            axes = torch.cat(directions, 1)[blanket]
        if projection:
            unprojected = axes.shape[1] - len(projection.moves)
            moves = pad(projection.moves[:, blanket], (0, 0, 0, unprojected)).contiguous()
        predictor = cls(fit.ensemble, reads, axes, intercept, {"plain": fit.curve})
        return replace(predictor, left_out=left_out, blanket=blanket, moves=moves)

    def inputs(self, z: Tensor) -> Tensor:
        """Take the shortcuts out of the blanket's latents, as the ensemble needs them."""
        return self._projected(z)[:, self.reads]

    def without_shortcuts(self, z: Tensor) -> Tensor:
        """Take the shortcuts out of the blanket's latents, as any other model needs them."""
        if isinstance(self.erasure, ExplainedPart):
            return self.erasure(self.outputs(z))
        return self.erasure(self._projected(z)) if self.erasure else self._projected(z)

    def _projected(self, z: Tensor) -> Tensor:
        return z if self.moves is None else Projection(self.axes, self.moves)(z)

    def outputs(self, z: Tensor) -> Tensor:
        """Compute logits, or a standardised y, from the blanket's latents."""
        return self.ensemble.outputs(self.inputs(z)) + self.intercept


PREDICTOR = Record("predictor", Predictor, _STORED)
