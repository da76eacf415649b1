"""Compare latents with the true ones, by the mean correlation of the paper's Figure 3."""

from collections.abc import Collection

import numpy as np
from scipy.optimize import linear_sum_assignment

from cmbrl.inputs.dataset import Array


def mean_correlation(first: Array, second: Array) -> float:
    """Match each column of `first` to one of `second`, by absolute correlation. A column that is
    left without a partner counts as zero."""
    return float(_matches(first, second)[2].sum() / first.shape[1])


def recovery(
    truth: Array, true_blanket: Collection[int], latents: Array, blanket: Collection[int]
) -> dict[str, float]:
    """Give the mean `correlation`, and the `blanket_f1` of the latents that match the true ones.

    Both arrays hold the same rows. A member of `blanket` that matches nothing is a false one.
    """
    true, found, correlations = _matches(truth, latents)
    hits = sum(i in true_blanket and j in blanket for i, j in zip(true, found, strict=True))
    return {
        "correlation": float(correlations.sum() / truth.shape[1]),
        "blanket_f1": 2 * hits / max(len(true_blanket) + len(blanket), 1),
    }


def _matches(first: Array, second: Array) -> tuple[Array, Array, Array]:
    first, second = ((z - z.mean(0)) / z.std(0).clip(min=1e-12) for z in (first, second))
    correlations = np.abs(first.T @ second) / len(first)
    rows, columns = linear_sum_assignment(correlations, maximize=True)
    return rows, columns, correlations[rows, columns]
