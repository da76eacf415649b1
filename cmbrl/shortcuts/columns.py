"""Remove a shortcut by leaving columns out, where the latents are a table's columns.

A column is a suspect if two things differ between domains: how it follows y, and how y follows it
given the prediction. The first is measured precisely, but a cause whose spread varies shows it too.
The second is what invariance forbids.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cmbrl.inputs.dataset import Array
from cmbrl.learners.protocol import Fit
from cmbrl.params.schema import PredictorParams
from cmbrl.rows import Rows
from cmbrl.runtime import torch_generator
from cmbrl.shortcuts.check import REQUIRED_CUT, can_be_tested, chi2_tail, subjects_in

MAX_ROWS = 100_000
MAX_ROUNDS = 3


@dataclass(frozen=True)
class _Slopes:
    """Cochran's test of equal slopes in all domains. Each array is (classes, columns)."""

    disagreement: Array
    degrees: Array
    strength: Array
    """The squared common slope over its variance."""

    @classmethod
    def of(cls, per_domain: list[tuple[Tensor, Tensor]]) -> "_Slopes":
        """Combine each domain's slopes and their precisions, which are zero where it has none."""
        slopes, precisions = (torch.stack(part) for part in zip(*per_domain, strict=True))
        total = precisions.sum(0)
        common = (slopes * precisions).sum(0) / total.clamp(min=1e-12)
        disagreement = ((slopes - common).square() * precisions).sum(0)
        degrees = ((precisions > 0).sum(0) - 1).clamp(min=1)
        return cls(disagreement.numpy(), degrees.numpy(), (common**2 * total).numpy())

    def log_p_values(self) -> Array:
        """Give a value for each column, corrected for the number of classes."""
        log_p = np.log(chi2_tail(self.disagreement.clip(max=1_400), self.degrees))
        return log_p.min(0) + np.log(len(log_p))

    def excess(self) -> Array:
        """Give each column's disagreement beyond what chance gives."""
        return (self.disagreement - self.degrees).sum(0)

    def instability(self) -> Array:
        """Estimate the variance of each column's slope, over the square of its mean."""
        return self.excess() / self.strength.sum(0).clip(min=1)


def _outcomes(rows: Rows) -> Tensor:
    """Give y as a column, or an indicator for each class. Two classes need only one."""
    if rows.classes is None:
        return rows.y[:, None].double()
    return one_hot(rows.y, rows.classes)[:, rows.classes == 2 :].double()


def _domains(rows: Rows) -> list[Tensor]:
    return [(rows.u == u).nonzero()[:, 0] for u in rows.u.unique()]


def _precision_kept(rows: Rows, here: Tensor, y: Tensor, scores: Callable[[int], Tensor]) -> Tensor:
    """Give the share of each slope's precision that remains in one domain once groups are counted.

    `scores` gives each row's gradients in one outcome's slopes. The share is zero for an outcome
    with too few groups outside its commonest value.
    """
    groups = subjects_in(rows.group[here])
    enough = torch.tensor([[can_be_tested(outcome, groups)] for outcome in y.T]).double()
    if not groups.repeat:
        return enough
    return enough / torch.stack([groups.design_effect(scores(k)) for k in range(y.shape[1])])


def _on_label(z: Tensor, rows: Rows) -> _Slopes:
    """Test the slope of each column on y."""
    outcomes, floor = _outcomes(rows), 1e-2 * z.var(0) + 1e-12

    def in_domain(here: Tensor) -> tuple[Tensor, Tensor]:
        y, x = outcomes[here] - outcomes[here].mean(0), z[here] - z[here].mean(0)
        spread = y.square().sum(0)[:, None].clamp(min=1e-12)
        slopes = y.T @ x / spread
        noise = (x.square().sum(0) - slopes**2 * spread) / len(here)
        kept = _precision_kept(rows, here, y, lambda k: y[:, [k]] * (x - y[:, [k]] * slopes[k]))
        return slopes, kept * spread / noise.clamp(min=floor)

    return _Slopes.of([in_domain(here) for here in _domains(rows)])


def _on_residual(z: Tensor, output: Tensor, rows: Rows) -> _Slopes:
    """Test the slope that y has on each column beyond the prediction, by one Newton step."""
    outcomes = _outcomes(rows)
    expected = output if rows.classes is None else output.softmax(1)[:, -outcomes.shape[1] :]

    def in_domain(here: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = z[here], outcomes[here] - expected[here]
        weight = torch.ones_like(residual)
        if rows.classes is not None:
            weight = (expected[here] * (1 - expected[here])).clamp(min=1e-6)
        residual -= weight * residual.sum(0) / weight.sum(0)  # The domain's own intercept.
        centre = weight.T @ x / weight.sum(0)[:, None]
        curvature, variance = (
            (w.T @ x**2 - 2 * centre * (w.T @ x) + centre**2 * w.sum(0)[:, None]).clamp(min=1e-9)
            for w in (weight, residual**2)
        )
        # With few errors the robust variance is too small, so the model's own is a floor.
        variance = variance.maximum(curvature * (residual.var() if rows.classes is None else 1))
        slopes = residual.T @ x / curvature

        def scores(k: int) -> Tensor:
            centred = x - centre[k]
            return centred * (residual[:, [k]] - weight[:, [k]] * slopes[k] * centred)

        kept = _precision_kept(rows, here, outcomes[here], scores) * (curvature > 1e-6)
        return slopes, kept * curvature**2 / variance

    return _Slopes.of([in_domain(here) for here in _domains(rows)])


@dataclass(frozen=True)
class Removal:
    p_value: float | None
    """That the first suspect's effect is the same in all domains. None without a suspect."""
    columns: list[int]
    fit: Fit | None
    """The fit on the other columns. None if leaving them out did not help."""


def remove_shifting_columns(
    rows: Rows,
    plain: Fit,
    failed: bool,
    refit: Callable[[list[int]], Fit],
    params: PredictorParams,
    seed: int,
) -> Removal:
    """Leave out suspects and refit, for a few rounds, and never more than half of the columns.

    A column that the user keeps is tested like any other, and never left out.

    If the predictor has `failed` its check, the first suspect is the column whose relation to y
    differs most clearly. A shortcut distorts the effects of honest columns too.

    The result stands only if it cures what was found. No effect may still differ between domains
    by more than a fifth of the first suspect's. And the prediction must follow y five times more
    steadily than the columns did, though strong enough that it could have failed to. Where domains
    merely differ, everything is as unsteady as the suspects, and nothing is left out.
    """
    picked = torch.randperm(len(rows), generator=torch_generator(seed, "column rows"))[:MAX_ROWS]
    sample = rows.to(torch.device("cpu")).take(picked)
    z, count = sample.x.double(), sample.x.shape[1]
    log_level = np.log(params.check_level / count)
    on_label = _on_label(z, sample)
    shifts, instability = on_label.log_p_values() < log_level, on_label.instability()
    if not shifts.any():
        return Removal(None, [], None)
    effects = _on_residual(z, plain.out_of_fold.cpu()[picked].double(), sample)
    log_p = effects.log_p_values()[shifts].min() + np.log(shifts.sum())
    removal = Removal(float(np.exp(min(log_p, 0))), [], None)
    tolerated = effects.excess()[shifts].max() / REQUIRED_CUT
    kept, free = np.ones(count, dtype=bool), ~np.isin(np.arange(count), rows.hints.keep)
    for _ in range(MAX_ROUNDS):
        candidates = shifts & kept
        log_p = np.where(candidates, effects.log_p_values() + np.log(max(candidates.sum(), 1)), 0)
        suspects = log_p < np.log(params.column_level)
        if failed and kept.all():
            clarity = np.where(shifts, on_label.excess(), 0)
            suspects = (clarity == clarity.max()) | (suspects & (clarity >= clarity.max() / 2))
        else:
            suspects &= instability >= instability[log_p.argmin()] / 2
        suspects &= free
        kept &= ~suspects
        if not suspects.any() or kept.sum() < count / 2:
            break
        fit = refit(kept.nonzero()[0].tolist())
        output = fit.out_of_fold.cpu()[picked].double()
        effects = _on_residual(z, output, sample)
        differs = kept & (effects.log_p_values() < log_level) & (effects.excess() > tolerated)
        steady = _is_steady(output, sample, instability[~kept].min(), params.check_level)
        if steady and not differs.any():
            removal = Removal(removal.p_value, (~kept).nonzero()[0].tolist(), fit)
    return removal


def _is_steady(output: Tensor, rows: Rows, instability: float, level: float) -> bool:
    if rows.classes is not None:
        output = (output - output.mean(1, keepdim=True))[:, rows.classes == 2 :]
    slopes = _on_label(output, rows)
    disagreement, degrees, strength = (np.trace(part) for part in vars(slopes).values())
    expected = instability * strength
    could_have_failed = chi2_tail(expected + degrees, degrees) < level
    return bool(could_have_failed and disagreement - degrees <= expected / REQUIRED_CUT)
