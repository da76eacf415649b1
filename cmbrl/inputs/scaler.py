"""Standardise the values that a reader gives, and find the outliers that would distort that."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cmbrl.inputs.dataset import Array
from cmbrl.utils.privacy import MIN_PEOPLE, count_people, pooled_quantiles

CHUNK_VALUES = 2**19
SAMPLE_PEOPLE = 200
CLIP = 20.0
"""Standard deviations. A typing error further out would decide a prediction alone."""
FENCE = 10.0
"""Tukey's fence: an outlier lies this many widths beyond the middle 90% of the distinct values."""
_CODE = re.compile(r"-9+[789]?(\.9+)?|9{2,}[789]?(\.9+)?|9\.9{2,}|-?(8{3,}|7{3,})")
UNBOUNDED = (-np.inf, np.inf)
NEARLY_CONSTANT = (
    f"fewer than {MIN_PEOPLE} people differ from the rest. A model would give their values away, "
    "so it is not read."
)


@dataclass(frozen=True)
class Scaler:
    """Standardises each column, and fills in the missing values."""

    centre: Tensor
    factor: Tensor
    """Zero for a column that was constant in training, which then never matters."""
    bounds: Tensor
    """(2, columns): values are first clipped to these, where training had far outliers."""

    @classmethod
    def fit(
        cls, values: Array, shared_scale: bool, person: Array | None = None
    ) -> tuple[Self, dict[int, str]]:
        """Return the scaler, and what the user should know of some columns.

        Pixels share one scale, or those at an image's edge would be blown up. `person` numbers
        the person of each row, and nothing that is stored gives one person's value away.
        """
        person = np.arange(len(values)) if person is None else person
        first_rows = np.unique(person, return_index=True)[1]
        sample = first_rows[:: len(first_rows) // SAMPLE_PEOPLE + 1]
        bounds = np.repeat([[-np.inf], [np.inf]], values.shape[1], axis=1)
        remarks, parts = {}, []
        width = max(CHUNK_VALUES // len(values), 8)
        for start in range(0, values.shape[1], width):
            chunk = values[:, start : start + width].astype(float, order="F")
            summary = _summary(chunk)
            unusual = [] if shared_scale else _columns_to_check(chunk[sample], summary)
            for i in unusual:
                column = chunk[:, i]
                bounds[:, start + i], remark = _clean(column, person)
                summary[:, i] = _summary(column[:, None])[:, 0]
                low, high = summary[2:, i]
                if not ((column > low) & (column < high)).any():
                    # Half its range, so that a rare category does not become a huge number.
                    summary[1, i] = ((high - low) / 2) ** 2
                if remark:
                    remarks[start + i] = remark
            parts.append(summary[:2])
        centre, variance = np.nan_to_num(np.hstack(parts))
        spread = np.sqrt(np.full_like(variance, variance.mean()) if shared_scale else variance)
        factor = 1 / np.where(spread > 1e-12 * np.abs(centre), spread, np.inf)
        return cls(*map(torch.tensor, (centre, factor, bounds))), remarks

    def __call__(self, values: Array) -> Tensor:
        """Scale to float32. An unknown value becomes the training mean."""
        centre, factor, bounds = self.centre.numpy(), self.factor.numpy(), self.bounds.numpy()
        scaled = torch.empty(values.shape, dtype=torch.float32)
        rows = max(CHUNK_VALUES // 8 // values.shape[1], 1)
        bounded = np.isfinite(bounds).any()
        for start in range(0, len(values), rows):
            chunk = values[start : start + rows]
            chunk = (chunk.clip(*bounds) if bounded else chunk) - centre
            chunk *= factor
            chunk[np.isnan(chunk)] = 0
            scaled.numpy()[start : start + rows] = chunk.clip(-CLIP, CLIP, out=chunk)
        return scaled

    def undo(self, scaled: Tensor) -> Tensor:
        """Convert scaled values back to the columns' own units."""
        return self.centre + torch.where(self.factor > 0, scaled / self.factor, 0)


def _summary(values: Array) -> Array:
    """Compute each column's mean, variance, minimum and maximum, over its known values."""
    unknown = np.isnan(values)
    count = np.maximum(len(values) - np.count_nonzero(unknown, axis=0), 1)
    centred = np.where(unknown, 0, values)
    mean = centred.sum(0) / count
    centred -= mean
    centred[unknown] = 0
    variance = np.einsum("ij,ij->j", centred, centred) / count
    return np.stack([mean, variance, np.fmin.reduce(values), np.fmax.reduce(values)])


def _columns_to_check(sample: Array, summary: Array) -> list[int]:
    """List the columns with few values or possible outliers, since only those need sorting."""
    low, high = summary[2:]
    ordered = np.sort(sample, axis=0)
    steps = np.nan_to_num(np.diff(ordered, axis=0))
    few = np.count_nonzero(steps, axis=0) < MIN_PEOPLE
    split = steps.max(0, initial=0) > (high - low) / 2
    last = np.count_nonzero(~np.isnan(ordered), axis=0) - 1
    middle = np.take_along_axis(ordered, np.stack([last // 20, last - last // 20]), 0)
    extreme = high - low > FENCE / 2 * np.ptp(middle, axis=0)
    flagged = (few | split | extreme).tolist()
    ends = enumerate(zip(low.tolist(), high.tolist(), strict=True))
    return [i for i, pair in ends if flagged[i] or any(map(looks_like_code, pair))]


def _clean(column: Array, person: Array) -> tuple[tuple[float, float], str]:
    """Clip a column's outliers in place, or blank what would give someone away.

    Returns the bounds to clip new values to, and any remark for the user.
    """
    known = ~np.isnan(column)
    distinct, counts = np.unique(column[known], return_counts=True)
    if set(distinct[:3]) <= {0, 1}:
        return UNBOUNDED, ""
    codes, others = find_outliers(distinct)
    far = codes + others
    # Beside a value that nearly all share, the mean and the variance would show the others.
    usual = known & ~np.isin(column, far)
    commonest = distinct[np.where(np.isin(distinct, far), 0, counts).argmax()]
    differing = count_people(person[usual & (column != commonest)])
    if differing < MIN_PEOPLE and count_people(person) >= differing + MIN_PEOPLE:
        shared = count_people(person[column == commonest]) >= MIN_PEOPLE
        column[:] = commonest if shared else 0
        return UNBOUNDED, NEARLY_CONSTANT if len(distinct) > 1 else ""
    if not far:
        return UNBOUNDED, ""
    low, high = pooled_bounds(column[usual], person[usual])
    bounds = low if distinct[0] in far else -np.inf, high if distinct[-1] in far else np.inf
    column.clip(*bounds, out=column)
    remark = (
        f"{format_values(codes)} lies far from all other values, and may be a code for "
        "'missing'. It is read as an extreme value. If it is missing, empty its cells."
    )
    return bounds, remark if codes else ""


def looks_like_code(value: float) -> bool:
    """Whether a number is a usual code for "missing", such as -9, 998 or 7777."""
    return _CODE.fullmatch(f"{value:.12g}") is not None


def find_outliers(values: Array) -> tuple[list[float], list[float]]:
    """Find outliers among the distinct values, so that a code is found however many rows hold it.

    Returns those that look like codes for "missing", such as 9999 or -99, and all others. A code at
    either end needs only to lie one range of the other values beyond them.
    """
    distinct = np.unique(values[~np.isnan(values)]).astype(float)
    is_code = np.isin(distinct, [v for v in (*distinct[:3], *distinct[-3:]) if looks_like_code(v)])
    if len(rest := distinct[~is_code]) < 2:
        return [], []
    is_code &= np.abs(distinct - distinct.clip(rest[0], rest[-1])) > np.ptp(rest)
    codes, rest = distinct[is_code].tolist(), distinct[~is_code]
    if len(rest) < 5:
        return codes, []
    low, high = np.quantile(rest, 0.05, method="higher"), np.quantile(rest, 0.95, method="lower")
    return codes, rest[np.abs(rest - rest.clip(low, high)) > FENCE * (high - low)].tolist()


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
