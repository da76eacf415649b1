"""What else predicts: linear scores for the label, from what the latents leave of the features."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cmbrl.latent.spectrum import Spectrum
from cmbrl.nn.cells import weights_of
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import derive_seed

FOLDS = 8
PENALTIES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
"""In units of a column's mean variance."""
MAX_COLUMNS = 1_024
"""Of more columns, this many principal components are read."""
MAX_SCORES = 128
MIN_GAIN = 0.002
"""Scores are idle unless they explain this share of what the latents leave of the label."""


@dataclass(frozen=True)
class Rest:
    """The scores `x @ weights + constant`."""

    weights: Tensor
    constant: Tensor
    taken: Tensor
    """The directions that the latents hold already. The scores are uncorrelated with them."""

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.weights + self.constant

    @property
    def count(self) -> int:
        return self.weights.shape[1]

    @classmethod
    def fit(cls, taken: Tensor, rows: Rows, seed: int) -> tuple[Self, Tensor, bool]:
        """Fit a ridge regression, and give the rows' scores by fits that did not see their groups.

        Scores of seen rows would be too good, and the predictor would learn to trust them. The
        third result says whether they predict anything.
        """
        basis = torch.eye(rows.x.shape[1]) if rows.x.shape[1] <= MAX_COLUMNS else None
        x, z = rows.x, rows.x @ taken
        if basis is None:
            basis = Spectrum.of(rows, seed).directions[:, :MAX_COLUMNS]
            x = x @ basis
        weight, known = weights_of(rows).float(), torch.cat([z.new_ones(len(z), 1), z], 1)
        y = rows.y[:, None] if rows.classes is None else one_hot(rows.y, rows.classes).float()
        weighted = (known * weight[:, None]).T
        inverse = torch.linalg.pinv((weighted @ known).double(), hermitian=True, rtol=1e-6).float()
        explained = inverse @ (weighted @ x)
        x, y = torch.addmm(x, known, explained, alpha=-1), y - known @ (inverse @ (weighted @ y))
        folds = Folds(rows, FOLDS, derive_seed(seed, "rest"))
        slopes, scores = _cross_fitted_ridge(x, y, weight, folds)
        output = _main_outputs(scores, weight, rows.classes)
        slopes, known_part = slopes @ output, explained @ slopes @ output
        rest = cls(basis @ slopes - taken @ known_part[1:], -known_part[0], taken)
        errors = [weight @ own.square().sum(1) for own in (y - scores, y)]
        return rest, scores @ output, bool(errors[0] < (1 - MIN_GAIN) * errors[1])


def _cross_fitted_ridge(
    x: Tensor, y: Tensor, weight: Tensor, folds: Folds
) -> tuple[Tensor, Tensor]:
    """Give the slopes from all rows, and each row's prediction from the other folds."""
    root, parts = weight.sqrt()[:, None], folds.held_out
    scaled = ((x[part] * root[part], y[part] * root[part]) for part in parts)
    pairs = [((own.T @ own).double(), (own.T @ label).double()) for own, label in scaled]
    grams, products = (torch.stack(own) for own in zip(*pairs, strict=True))
    gram, product = grams.sum(0), products.sum(0)
    ridge = gram.diagonal().mean().clamp(min=1e-8) * torch.eye(len(gram))

    def solve(gram: Tensor, product: Tensor, penalty: float) -> Tensor:
        return torch.cholesky_solve(product, torch.linalg.cholesky(gram + penalty * ridge))

    least, chosen, best = torch.inf, PENALTIES[0], torch.zeros_like(products)
    for penalty in PENALTIES:
        slopes = solve(gram - grams, product - products, penalty)
        if (error := (slopes * (grams @ slopes - 2 * products)).sum().item()) >= least:
            break
        least, chosen, best = error, penalty, slopes
    scores = [x[part] @ slopes.float() for part, slopes in zip(parts, best, strict=True)]
    return solve(gram, product, chosen).float(), folds.in_row_order(scores)


def _main_outputs(scores: Tensor, weight: Tensor, classes: int | None) -> Tensor:
    """Turn the classes' scores into uncorrelated ones, one fewer, whose mean variance is 1."""
    variances, directions = torch.linalg.eigh(scores.T @ (scores * weight[:, None]))
    count = min(max((classes or 0) - 1, 1), MAX_SCORES)
    variances, directions = variances.flip(0)[:count], directions.flip(1)[:, :count]
    directions = torch.where(directions[-1] >= 0, directions, -directions)
    return directions / variances.mean().clamp(min=1e-12).sqrt()
