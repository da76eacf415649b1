"""Correct for a shortcut that is spread over latents which mean nothing alone.

A small model learns p(y | shift axes, u). The learner is then fitted with that model's output as a
fixed offset, and so learns only what the shifting directions do not explain. It predicts without
the offset (a product of experts).
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cmbrl.learners.protocol import base_rate
from cmbrl.nn.crossfit import Schedule, crossfit, out_of_fold
from cmbrl.nn.likelihoods import likelihood_for
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import PredictorParams
from cmbrl.shortcuts.attempts import Attempt, Fitter, Outcome
from cmbrl.shortcuts.axes import shift_axes
from cmbrl.shortcuts.suspects import harm
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import derive_seed, torch_generator

HIDDEN = 32
STEPS = 1_500
CENTRES, SHARPNESS = 512, 5.0
"""The kernel falls to exp(-SHARPNESS) at the typical distance between two rows."""


@dataclass(frozen=True)
class Correction:
    axes: Tensor
    """(all latents, axes). A curved axis is given by the straight one that is most like it."""
    attempt: Attempt | None = None
    """None if nothing shifts, or the learner takes no offset."""
    cures: bool = False


def correct_by_offset(plain: Attempt, fitter: Fitter, params: PredictorParams) -> Correction:
    """Fit again beside a model of the shift axes, or of a curved one if that is no cure.

    The blanket was chosen with the shortcut in view, which hides weaker latents. So this fit reads
    the widest selection.
    """
    rows = fitter.rows.with_columns(fitter.selections[-1])
    axes = shift_axes(rows, fitter.seed)
    straight = _beside(rows.x @ axes, axes, plain, fitter, params)
    if straight.cures or rows.hints.many_faint:
        return straight
    position = _curved_position(rows, fitter.seed)
    gram = rows.x.T @ rows.x + torch.eye(len(axes), device=axes.device)
    curved = _beside(position, torch.linalg.solve(gram, rows.x.T @ position), plain, fitter, params)
    return curved if curved.cures else straight


def _curved_position(rows: Rows, seed: int) -> Tensor:
    """Place the rows on the first shift axis of a Gaussian kernel's features, if there is one."""
    from sklearn.kernel_approximation import Nystroem

    z = rows.x.cpu().numpy()
    gamma = SHARPNESS / max(2 * float(z.var(0).sum()), 1e-12)
    kernel = Nystroem(
        gamma=gamma,
        n_components=min(CENTRES, len(z)),
        random_state=derive_seed(seed, "centres") % 2**31,
    )
    features = rows.x.new_tensor(kernel.fit_transform(z))
    features -= features.mean(0)
    return features @ shift_axes(rows.with_x(features), seed)[:, :1]


def _beside(
    position: Tensor, axes: Tensor, plain: Attempt, fitter: Fitter, params: PredictorParams
) -> Correction:
    """Fit beside a model of the rows' positions on some axes, and judge the result."""
    reads, folds, seed, domains = fitter.selections[-1], fitter.folds, fitter.seed, fitter.domains
    rows = fitter.rows.with_columns(reads)
    whole = torch.zeros(fitter.rows.x.shape[1], axes.shape[1])
    whole[reads] = axes.cpu()
    if not axes.shape[1] or not fitter.learner.takes_offset(rows):
        return Correction(whole)
    offset = shift_expert(rows, position, folds, params.max_steps, seed)
    fit = fitter.learner.fit(rows, folds, seed, offset)
    before, after = plain.fit.out_of_fold.cpu(), fit.out_of_fold.cpu()
    outcome = Outcome.of(after + intercept_after_offset(rows), domains)
    instability = domains.on_label(domains.by_outcome(before - after)[:, None]).instability()[0]
    harmful = harm(before, after, domains)
    cures = outcome.cures(plain.outcome, instability, harmful, params.check_level)
    return Correction(whole, Attempt(reads, fit, outcome), cures)


def intercept_after_offset(rows: Rows) -> Tensor:
    """Restore the class frequencies, which the offset takes from a classifier."""
    return base_rate(rows).cpu() * (rows.classes is not None)


def shift_expert(rows: Rows, position: Tensor, folds: Folds, max_steps: int, seed: int) -> Tensor:
    """Fit p(y | position on the shift axes, u), and return its out-of-fold outputs."""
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
