"""Training rows, each with a model that did not train on it. They exist only during a fit."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from cmbrl.predictor.blend.stacking import FoldModels
from cmbrl.predictor.predictor import Predictor
from cmbrl.predictor.scores import LabelScorer
from cmbrl.shortcuts.remedy import Remedy
from cmbrl.utils.folds import DomainFolds, domain_folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU


@dataclass(frozen=True)
class HeldOut:
    rows: Rows
    """With their own weights, and all the latents as x."""
    outputs: Tensor
    by_domain: bool
    """Whether a row's model saw nothing of its domain. Otherwise it saw the domain's other rows."""

    @classmethod
    def of(
        cls, predictor: Predictor, models: FoldModels, rows: Rows, fold: Tensor, by_domain: bool
    ) -> Self:
        """Predict each row with its fold's model, in place of the predictor's own ensemble."""
        rows = rows.to(CPU)
        inputs = predictor.inputs(rows.x[:, predictor.blanket])
        outputs = torch.cat([models(inputs[fold == k], int(k)) for k in fold.unique()])
        in_row_order = outputs[fold.argsort(stable=True).argsort()]
        return cls(rows, in_row_order + predictor.intercept, by_domain)

    def predictions(self) -> Rows:
        """Give the rows with their outputs as x."""
        return self.rows.with_x(self.outputs)


@dataclass(frozen=True)
class LeftOutDomains:
    """Folds of whole domains. Each has label scores that were learnt without its domains."""

    rows: Rows
    """As a learner must see them."""
    folds: DomainFolds
    scored: Rows
    """The rows that a fold leaves out, with their own weights and without a projection."""

    @classmethod
    def of(
        cls, rows: Rows, remedy: Remedy, scorer: LabelScorer, count: int, seed: int
    ) -> Self | None:
        """Make at most `count` folds. None if no domain can be left out."""
        if (folds := domain_folds(rows, count, seed)) is None:
            return None
        seen, folds = scorer.in_folds(replace(rows, weight=remedy(rows).weight), folds)
        scored = rows.take(folds.scored).with_x(seen.x[folds.scored])
        return cls(remedy.projected(seen), folds, scored)

    def held_out(self, predictor: Predictor, models: FoldModels) -> HeldOut:
        fold = self.folds.fold[self.folds.scored.cpu()]
        return HeldOut.of(predictor, models, self.scored, fold, by_domain=True)
