"""Find values that lie so far from all others that they would decide a column's scale alone."""

import re
from typing import NamedTuple

import numpy as np

from cmbrl.inputs.dataset import Array
from cmbrl.utils.privacy import pooled_quantiles

FENCE = 10.0
"""Tukey's fence: an outlier lies this many widths beyond the middle 90% of the distinct values."""
_CODE = re.compile(r"-9+[789]?(\.9+)?|9{2,}[789]?(\.9+)?|9\.9{2,}|-?(8{3,}|7{3,})")


class Outliers(NamedTuple):
    """The distinct outliers of a column."""

    codes: list[float]
    """Those that look like codes for "missing", such as 9999 or -99."""
    others: list[float]
    below: bool
    above: bool
    """Whether any lie below, and above, the other values."""


def looks_like_code(value: float) -> bool:
    """Whether a number is a usual code for "missing", such as -9, 998 or 7777."""
    return _CODE.fullmatch(f"{value:.12g}") is not None


def find_outliers(values: Array) -> Outliers:
    """Find outliers among the distinct values, so that a code is found however many rows hold it.

    A code at either end needs only to lie one range of the other values beyond them.
    """
    distinct = np.unique(values[~np.isnan(values)]).astype(float)
    is_code = np.isin(distinct, [v for v in (*distinct[:3], *distinct[-3:]) if looks_like_code(v)])
    rest = distinct[~is_code]
    if len(rest) > 1:
        is_code &= np.abs(distinct - distinct.clip(rest[0], rest[-1])) > np.ptp(rest)
    else:
        is_code[:] = False
    far = is_code.copy()
    if len(rest := distinct[~is_code]) >= 5:
        low = np.quantile(rest, 0.05, method="higher")
        high = np.quantile(rest, 0.95, method="lower")
        far |= (distinct < low - FENCE * (high - low)) | (distinct > high + FENCE * (high - low))
    others = distinct[far & ~is_code].tolist()
    return Outliers(distinct[is_code].tolist(), others, bool(far[:1].any()), bool(far[-1:].any()))


def pooled_bounds(values: Array, person: Array) -> tuple[float, float]:
    """Give bounds to clip outliers to. Neither reveals one person's value.

    They lie a quarter of the range beyond the values, and three standard deviations from the mean
    at least, so that clipped outliers remain distinct.
    """
    low, high = pooled_quantiles(values, person, [0, 1])
    margin = (high - low) / 4
    reach = 3 * values.std()
    lowest = np.fmin(low - margin, values.mean() - reach)
    return float(lowest), float(np.fmax(high + margin, values.mean() + reach))


def format_values(values: list[float]) -> str:
    """List the first few numbers for a message."""
    shown = ", ".join(f"{value:.12g}" for value in values[:5])
    return f"{shown} and more" if len(values) > 5 else shown
