"""Fit a learner on folds, and predict each row by the model that did not see it."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from cmbrl.learners.network import Networks
from cmbrl.learners.protocol import Ensemble, Fit, Learner, domain_by_domain
from cmbrl.nn.crossfit import Curve
from cmbrl.utils.folds import Folds, Splits, in_latest_period
from cmbrl.utils.rows import Rows


class CrossValidated(NamedTuple):
    ensemble: Ensemble
    curve: Curve
    out_of_fold: Tensor
    """On the CPU."""
    folds: Folds


def fit_or_constant(learner: Learner, rows: Rows, splits: Splits, seed: int) -> Fit:
    """Without a column to learn from, predict the base rate.

    Among periods only the latest one stops the training, since no model has seen a later one.
    """
    if not rows.x.shape[1]:
        return Fit(Networks.constant(rows), [])
    if rows.hints.time_ordered:
        latest = in_latest_period(rows.u)
        stopping = [part[latest[part]] for part in splits.held_out]
        splits = Splits(splits.training, stopping) if all(map(len, stopping)) else splits
    return learner.fit(rows, splits, seed)


def cross_validate(learner: Learner, rows: Rows, folds: Folds, seed: int) -> CrossValidated:
    ensemble, curve = fit_or_constant(learner, rows, folds, seed)
    return CrossValidated(ensemble, curve, out_of_fold(ensemble, rows, folds), folds)


def out_of_fold(ensemble: Ensemble, rows: Rows, folds: Folds) -> Tensor:
    def of_fold(number: int, part: Tensor) -> Tensor:
        outputs, x = partial(ensemble.outputs, fold=number), rows.x[part.to(rows.x.device)].cpu()
        if ensemble.reads_batch:
            return domain_by_domain(outputs, x, rows.u.cpu()[part.cpu()])
        return outputs(x)

    return folds.in_row_order([of_fold(*pair) for pair in enumerate(folds.held_out)]).cpu()


def refit(learner: Learner, tried: CrossValidated, rows: Rows, seed: int) -> Ensemble:
    """Fit on all these rows, at the complexity that cross-validation chose.

    A learner that cannot do without held-out rows is fitted on folds of them, whose average has
    then learnt from every row too.
    """
    if learner.needs_held_out:
        return fit_or_constant(learner, rows, Folds(rows, tried.folds.count, seed), seed).ensemble
    growth = len(rows) * tried.folds.count / sum(map(len, tried.folds.training))
    fixed = learner.fixed_at(Fit(tried.ensemble, tried.curve), growth)
    return fit_or_constant(fixed, rows, Splits.whole(rows, fixed.restarts), seed).ensemble
