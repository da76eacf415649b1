"""Training rows, each with a model that did not train on it. They exist only during a fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from cmbrl.predictor.blend.trial import LeftOutModels
from cmbrl.predictor.predictor import Predictor
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU


@dataclass(frozen=True)
class HeldOut:
    rows: Rows
    """Their x has all the latents."""
    fold: Tensor
    predict: Callable[[Tensor, int], Tensor]
    """Computes the outputs of one fold's model from all the latents."""
    by_domain: bool
    """Whether a row's model saw nothing of its domain. Otherwise it saw the domain's other rows."""

    @classmethod
    def within_domains(cls, predictor: Predictor, rows: Rows, fold: Tensor) -> Self:
        """`predictor` holds a model for each fold."""

        def predict(z: Tensor, number: int) -> Tensor:
            return predictor.outputs(z[:, predictor.blanket], number)

        return cls(rows.to(CPU), fold, predict, by_domain=False)

    @classmethod
    def across_domains(cls, predictor: Predictor, rows: Rows, models: LeftOutModels) -> Self:
        def predict(z: Tensor, number: int) -> Tensor:
            return models.predict(predictor.inputs(z[:, predictor.blanket]), number)

        rows = rows.to(CPU)
        order = rows.origin.argsort()
        positions = order[torch.searchsorted(rows.origin[order], models.origin)]
        return cls(rows.take(positions), models.fold, predict, by_domain=True)

    def take(self, index: Tensor) -> Self:
        return replace(self, rows=self.rows.take(index), fold=self.fold[index])

    def outputs_for(self, z: Tensor) -> Tensor:
        """Predict from changed latents of these rows."""
        parts = [(self.fold == k).nonzero()[:, 0] for k in self.fold.unique()]
        found = torch.cat([self.predict(z[part], int(self.fold[part[0]])) for part in parts])
        return torch.empty_like(found).index_copy_(0, torch.cat(parts), found)

    @cached_property
    def outputs(self) -> Tensor:
        return self.outputs_for(self.rows.x)
