"""Training rows, each with a model that did not train on it. They exist only during a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from cmbrl.inputs.projection import FOLDS
from cmbrl.learners.protocol import Ensemble, Learner
from cmbrl.predictor.blend.trial import TRIAL_ROWS, LeftOutModels
from cmbrl.predictor.predictor import Predictor
from cmbrl.utils.folds import domain_folds
from cmbrl.utils.origins import positions
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator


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
        held_out = rows.take(positions(rows.origin, models.origin))
        return cls(held_out, models.fold, predict, by_domain=True)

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


def refitted_by_domain(
    fit: Callable[[Rows], Ensemble], without_domain: Sequence[Rows], seed: int
) -> tuple[Rows, LeftOutModels]:
    """Leave each fold of domains out of a reader's learnt columns too, which the trial cannot.

    A text's score carries every domain's labels, even in the other domains' rows.
    """
    folds = domain_folds(without_domain[0], FOLDS, seed)
    assert folds is not None
    parts = list(zip(without_domain, folds.training, folds.held_out, strict=True))
    models = [fit(own.take(training[:TRIAL_ROWS])) for own, training, _ in parts]
    x = folds.in_row_order([own.x[held] for own, _, held in parts])
    rows = without_domain[0].take(folds.scored).with_x(x)
    return rows, LeftOutModels.of(without_domain[0], folds, lambda z, k: models[k].outputs(z))


def forward_models(learner: Learner, rows: Rows, count: int, seed: int) -> LeftOutModels | None:
    """Fit a learner on the periods before each fold. None unless the domains are periods."""
    rows = rows.sample(TRIAL_ROWS, torch_generator(seed, "trial rows"))
    folds = domain_folds(rows, count, seed) if rows.hints.time_ordered else None
    if folds is None or not rows.x.shape[1]:
        return None
    return LeftOutModels.of(rows, folds, learner.fit(rows, folds, seed).ensemble.outputs)
