"""Correct for a shortcut that is spread over latents which mean nothing alone.

A small model learns p(y | shift axes, u). The learner is then fitted with that model's output as a
fixed offset, and so learns only what the shifting directions do not explain. It predicts without
the offset (a product of experts).
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cmbrl.learners.protocol import base_rate
from cmbrl.nn.crossfit import Schedule, crossfit, out_of_fold
from cmbrl.nn.folds import Folds
from cmbrl.nn.likelihoods import likelihood_for
from cmbrl.nn.mlp import MLP
from cmbrl.rows import Rows
from cmbrl.runtime import torch_generator
from cmbrl.shortcuts.attempts import Attempt, Fitter, Outcome
from cmbrl.shortcuts.axes import shift_axes
from cmbrl.shortcuts.suspects import harm

HIDDEN = 32
STEPS = 1_500


@dataclass(frozen=True)
class Correction:
    axes: Tensor
    """(the latents that the fit reads, axes)"""
    attempt: Attempt | None = None
    """None if nothing shifts, or the learner takes no offset."""
    intercept: Tensor | None = None
    """Restores the class frequencies that the offset took."""
    instability: float = 0.0
    harm: float = 0.0
    """Both are of the part of the prediction that the correction took away."""


def correct_by_offset(plain: Attempt, fitter: Fitter, max_steps: int) -> Correction:
    """Fit again beside a model of the shift axes."""
    rows, folds, seed = fitter.rows.with_columns(plain.reads), fitter.folds, fitter.seed
    axes = shift_axes(rows, seed)
    if not axes.shape[1] or not fitter.learner.takes_offset(rows):
        return Correction(axes.cpu())
    fit = fitter.learner.fit(rows, folds, seed, shift_expert(rows, axes, folds, max_steps, seed))
    intercept = base_rate(rows) * (rows.classes is not None)
    outcome = Outcome.of(fit.out_of_fold + intercept, fitter.domains)
    taken = fitter.domains.by_outcome((plain.fit.out_of_fold - fit.out_of_fold).cpu())
    instability = float(fitter.domains.on_label(taken[:, None]).instability()[0])
    attempt = replace(plain, fit=fit, outcome=outcome)
    harmful = harm(plain.fit.out_of_fold.cpu(), fit.out_of_fold.cpu(), fitter.domains)
    return Correction(axes.cpu(), attempt, intercept.cpu(), instability, harmful)


def shift_expert(rows: Rows, axes: Tensor, folds: Folds, max_steps: int, seed: int) -> Tensor:
    """Fit p(y | shift axes, u), and return its out-of-fold outputs."""
    position = rows.x @ axes
    position = (position - position.mean(0)) / position.std(0).clamp(min=1e-12)
    inputs = torch.cat([position, one_hot(rows.u, len(rows.domains))], 1)
    likelihood = likelihood_for(rows.classes)

    def row_loss(network: MLP, batch: Tensor, _: torch.Generator) -> Tensor:
        return -likelihood.log_prob(network(inputs[batch]), rows.y[batch])

    sizes = [inputs.shape[1], HIDDEN, HIDDEN, likelihood.outputs]
    start = MLP(sizes, torch_generator(seed, "shift expert"), members=folds.count)
    steps = min(STEPS, max_steps)
    schedule = Schedule("shift expert", steps, 256, learning_rate=0.01, weight_decay=0.01)
    network, _ = crossfit(start, row_loss, folds, schedule, seed)
    return out_of_fold(network, inputs.__getitem__, folds)
