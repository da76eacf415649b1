"""The mean correlation coefficient, which the paper's Figure 3 measures identifiability by."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from cmbrl.inputs.dataset import Array


def mean_correlation(first: Array, second: Array) -> float:
    """Match each column of `first` to one of `second`, by absolute correlation. A column that is
    left without a partner counts as zero."""
    first, second = ((z - z.mean(0)) / z.std(0).clip(min=1e-12) for z in (first, second))
    correlations = np.abs(first.T @ second) / len(first)
    matched = correlations[linear_sum_assignment(correlations, maximize=True)]
    return float(matched.sum() / first.shape[1])
