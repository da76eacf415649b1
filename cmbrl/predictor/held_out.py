"""Training rows, each with a model that did not train on it. They exist only during a fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from cmbrl.learners.protocol import Fit
from cmbrl.predictor.predictor import Predictor
from cmbrl.utils.folds import Folds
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
    def within_domains(cls, predictor: Predictor, rows: Rows, folds: Folds) -> Self:
        def predict(z: Tensor, fold: int) -> Tensor:
            return predictor.outputs(z[:, predictor.blanket], fold)

        return cls(rows.to(CPU), folds.fold, predict, by_domain=False)

    @classmethod
    def across_domains(cls, predictor: Predictor, rows: Rows, fit: Fit) -> Self | None:
        """Reuse the learner's trial on left-out domains, if it made one."""
        if (trial := fit.trial) is None:
            return None

        def predict(z: Tensor, fold: int) -> Tensor:
            return trial.predict(predictor.inputs(z[:, predictor.blanket]), fold)

        rows = rows.to(CPU)
        order = rows.origin.argsort()
        positions = order[torch.searchsorted(rows.origin[order], trial.origin)]
        return cls(rows.take(positions), trial.fold, predict, by_domain=True)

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
