"""Take a shortcut out of the latents that `transform` hands to another model.

Weights keep the predictor from using a shortcut, but leave it in the latents, where a model that is
fitted without them finds it again. So the directions in which it moves them, at the same label, are
projected out. If a trial with boosted trees still finds it, or the projection loses signal, each
latent keeps only the part that the prediction explains.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cmbrl.learners.base import cross_validate
from cmbrl.learners.boosting import BoostingLearner
from cmbrl.shortcuts.reliance import TOLERANCE, ValueEffects
from cmbrl.shortcuts.remedy import Balancing, Projection, Remedy
from cmbrl.utils.adjustment import coefficients, r_squared, weights_of, within_label
from cmbrl.utils.folds import Folds
from cmbrl.utils.nuisance import Nuisance, coarse_bins
from cmbrl.utils.outputs import blanked, observed
from cmbrl.utils.rows import Rows

MAX_CLASSES = 20
"""With more, the trial is slow, and the prediction has as many dimensions as most blankets."""


@dataclass(frozen=True)
class ExplainedPart:
    """A linear regression of the latents on the predictor's outputs."""

    coefficients: Tensor

    def __call__(self, outputs: Tensor) -> Tensor:
        return _log_odds(outputs) @ self.coefficients


def fit_erasure(
    remedy: Remedy,
    nuisances: list[Nuisance],
    rows: Rows,
    balanced: Rows,
    blanket: list[int],
    seed: int,
) -> Projection | ExplainedPart:
    """Fit what `transform` applies to the latents of the `blanket`.

    `rows` have their own weights, and their held-out outputs as x. `balanced` holds the same rows
    under the remedy, with all the latents.
    """
    outputs, rows = rows.x, rows.with_x(balanced.x)
    # A column that was left out is no longer read, but a VAE's latent is still computed.
    z = blanked(rows.x, remedy.dropped if rows.hints.removable else [])[:, blanket]
    fallback = ExplainedPart(coefficients(z, _log_odds(outputs), balanced))
    if (rows.classes or 0) > MAX_CLASSES:
        return fallback

    suggested = _suggested_label(remedy, rows)
    projection = _projection(rows.with_x(z), suggested)
    kept = [i for i, latent in enumerate(blanket) if latent not in remedy.dropped]
    erased, label = projection(z)[:, kept], observed(rows.y, rows.classes or 1)
    if r_squared(label, z[:, kept], balanced) - r_squared(label, erased, balanced) >= TOLERANCE:
        return fallback

    trees = BoostingLearner(40, 0.3, 4, max_bin=32)
    trial = cross_validate(trees, rows.with_x(erased), Folds(rows, 2, seed), seed).out_of_fold
    shortcut = suggested.argmax(1) if (rows.classes or 0) > 2 else coarse_bins(suggested[:, -1])
    for value in [shortcut, *(nuisance.distinct(rows.origin) for nuisance in nuisances)]:
        of_model = ValueEffects.on_prediction(rows.with_x(outputs), value).share()
        if ValueEffects.on_prediction(rows.with_x(trial), value).exceeds(max(TOLERANCE, of_model)):
            return fallback
    return projection


def _suggested_label(remedy: Remedy, rows: Rows) -> Tensor:
    """Predict the label from the shortcuts alone, as a model that knows no domains would."""
    positions = [step.position for step in remedy.steps if isinstance(step, Balancing)]
    pooled = replace(rows, u=torch.zeros_like(rows.u), domains=rows.domains[:1])
    balancing = Balancing.fit(lambda some: torch.cat([own(some) for own in positions], 1), pooled)
    return balancing.label_and_estimate(pooled)[1]


def _projection(rows: Rows, suggested: Tensor) -> Projection:
    """Take out the canonical directions that follow the suggested label, at the same true one."""
    root = weights_of(rows).sqrt()[:, None]
    z, s = (root * within_label(values, rows) for values in (rows.x, suggested))
    whiten = _whitener(z)
    directions, correlations, _ = torch.linalg.svd((z @ whiten).T @ s @ _whitener(s), False)
    chance = z.shape[1] * float(root.pow(4).sum())
    axes = whiten @ directions[:, correlations**2 > TOLERANCE + chance]
    return Projection(axes.float(), ((z @ axes).T @ z).float())


def _whitener(values: Tensor) -> Tensor:
    variances, directions = torch.linalg.eigh(values.T @ values)
    varies = variances > 1e-5 * variances.sum()
    return directions[:, varies] / variances[varies].sqrt()


def _log_odds(outputs: Tensor) -> Tensor:
    """Give a constant, and each class's logit less the first's. A number stays as it is."""
    if outputs.shape[1] > 1:
        outputs = outputs[:, 1:] - outputs[:, :1]
    return torch.cat([torch.ones_like(outputs[:, :1]), outputs], 1)
