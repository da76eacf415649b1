"""Correct for a shortcut that is spread over latents which mean nothing alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cmbrl.params.schema import PredictorParams
from cmbrl.shortcuts.attempts import Attempt, Fitter, Outcome
from cmbrl.shortcuts.axes import shift_axes
from cmbrl.shortcuts.expert import Position, ShiftExpert, intercept_after_offset
from cmbrl.shortcuts.suspects import harm
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import derive_seed

CENTRES, SHARPNESS = 512, 5.0
"""The kernel falls to exp(-SHARPNESS) at the typical distance between two rows."""


@dataclass(frozen=True)
class Correction:
    axes: Tensor
    """(all latents, axes). A curved axis is given by the straight one that is most like it."""
    expert: ShiftExpert | None = None
    attempt: Attempt | None = None
    """None if nothing shifts, or the learner takes no offset."""
    cures: bool = False


def correct_by_offset(plain: Attempt, fitter: Fitter, params: PredictorParams) -> Correction:
    """Fit again beside a model of the shift axes, or of a curved one if that is no cure.

    The blanket was chosen with the shortcut in view, which hides weaker latents. So this fit reads
    all that are available.
    """
    rows = fitter.rows.with_columns(fitter.available)
    axes = shift_axes(rows, fitter.seed)
    straight = _beside(lambda z: z @ axes, axes, plain, fitter, params)
    if straight.cures or rows.hints.many_weak_features:
        return straight
    position = _curved_position(rows, fitter.seed)
    gram = rows.x.T @ rows.x + torch.eye(len(axes), device=axes.device)
    nearest = torch.linalg.solve(gram, rows.x.T @ position(rows.x))
    curved = _beside(position, nearest, plain, fitter, params)
    return curved if curved.cures else straight


def _curved_position(rows: Rows, seed: int) -> Position:
    """Place rows on the first shift axis of a Gaussian kernel's features, if there is one."""
    from sklearn.kernel_approximation import Nystroem

    z = rows.x.cpu().numpy()
    gamma = SHARPNESS / max(2 * float(z.var(0).sum()), 1e-12)
    kernel = Nystroem(
        gamma=gamma,
        n_components=min(CENTRES, len(z)),
        random_state=derive_seed(seed, "centres") % 2**31,
    )
    features = rows.x.new_tensor(kernel.fit_transform(z))
    axis = shift_axes(rows.with_x(features - features.mean(0)), seed)[:, :1]
    return lambda x: x.new_tensor(kernel.transform(x.cpu().numpy())) @ axis


def _beside(
    position: Position, axes: Tensor, plain: Attempt, fitter: Fitter, params: PredictorParams
) -> Correction:
    """Fit beside a model of the rows' positions on some axes, and judge the result."""
    reads, domains = fitter.available, fitter.domains
    rows = fitter.rows.with_columns(reads)
    whole = torch.zeros(fitter.rows.x.shape[1], axes.shape[1])
    whole[reads] = axes.cpu()
    if not axes.shape[1] or (rows.classes and not fitter.takes_offset):
        return Correction(whole)
    expert = ShiftExpert.fit(rows, position, fitter, params.max_steps)
    fit = fitter.cross_validate(expert.beside(rows), fitter.folds)
    before, after = plain.fit.out_of_fold, fit.out_of_fold
    outcome = Outcome.of(after + intercept_after_offset(rows), domains)
    instability = domains.on_label(domains.by_outcome(before - after)[:, None]).instability()[0]
    harmful = harm(before, after, domains)
    cures = outcome.cures(plain.outcome, instability, harmful, params.check_level)
    return Correction(whole, expert, Attempt(reads, fit, outcome), cures)
