"""Find values that lie so far from all others that they would decide a column's scale alone."""

import re
from typing import NamedTuple

import numpy as np

from cmbrl.inputs.dataset import Array
from cmbrl.utils.privacy import pooled_quantiles

FENCE = 10.0
"""An outlier lies this many times the range of the middle 90% of distinct values beyond it."""
MARGIN = 0.25
"""Outliers are moved to this share of the other values' range beyond them, and so stay apart."""
ZERO_GAP = 3.0
"""Standard deviations between zero and the mean of a column's other values."""
_CODE = re.compile(r"-9+[789]?(\.9+)?|9{2,}[789]?(\.9+)?|9\.9{2,}|-?(8{3,}|7{3,})")


class Outliers(NamedTuple):
    codes: list[float]
    """The outliers that look like codes for "missing", such as 9999 or -99."""
    others: list[float]
    below: bool
    above: bool


def looks_like_code(value: float) -> bool:
    return _CODE.fullmatch(f"{value:.12g}") is not None


def find_outliers(values: Array) -> Outliers:
    """Look at distinct values, so that a code is found however many rows hold it."""
    distinct = np.unique(values[~np.isnan(values)]).astype(float)
    far = np.zeros(len(distinct), dtype=bool)
    ends = {*range(min(len(distinct), 3)), *range(max(len(distinct) - 3, 0), len(distinct))}
    suspects = [end for end in sorted(ends) if looks_like_code(distinct[end])]
    if len(rest := np.delete(distinct, suspects)) > 1:
        far[suspects] = np.abs(
            distinct[suspects] - distinct[suspects].clip(rest[0], rest[-1])
        ) > np.ptp(rest)
    codes = far.copy()
    if len(rest := distinct[~far]) >= 5:
        low, high = (
            np.quantile(rest, 0.05, method="higher"),
            np.quantile(rest, 0.95, method="lower"),
        )
        far |= (distinct < low - FENCE * (high - low)) | (distinct > high + FENCE * (high - low))
    sides = bool(far[:1].any()), bool(far[-1:].any())
    return Outliers(distinct[codes].tolist(), distinct[far & ~codes].tolist(), *sides)


def pooled_bounds(values: Array, person: Array) -> tuple[float, float]:
    """Give two bounds just beyond the values, which show nobody's own value."""
    low, high = pooled_quantiles(values, person, [0, 1])
    margin, mean, reach = MARGIN * (high - low), values.mean(), 3 * values.std()
    return float(np.fmin(low - margin, mean - reach)), float(np.fmax(high + margin, mean + reach))


def label_limits(y: Array) -> Array | None:
    """Give the range to clip labels to, if a wide gap parts a few of them from all others.

    A long tail is part of the mean that is to be predicted, and is left as it is.
    """
    far = find_outliers(y).others
    usual = y[~np.isin(y, far)]
    limits = np.array([usual.min(), usual.max()])
    gaps = np.abs(far - np.clip(far, *limits))
    return limits if far and gaps.min() >= FENCE * np.ptp(usual) else None


def clipped_note(y: Array, limits: Array) -> str:
    count = int((y != y.clip(*limits)).sum())
    return (
        f"The label of {count:,} row{'s' * (count > 1)} lies far from all others, so learning "
        "clips it to their range. Check the largest and smallest labels."
    )


def zeros_look_missing(values: Array) -> bool:
    """Whether zero lies far below the many other values, as a cholesterol of 0 does."""
    if np.count_nonzero(values == 0) < 2:
        return False
    rest = values[(values != 0) & ~np.isnan(values)]
    if len(np.unique(rest)) <= 10:
        return False
    return bool(rest.min() > rest.std() / 2 and rest.mean() > ZERO_GAP * rest.std())


def spelt(values: list[float]) -> str:
    return ", ".join(f"{value:.12g}" for value in values[:5]) + " and more" * (len(values) > 5)
