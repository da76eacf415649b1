"""Summarise each column of the training rows, and how much it differs between their domains.

The audit of new rows compares with these summaries. They hold no row.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.outliers import looks_like_code
from cmbrl.inputs.reader import Field, Reader, Reading
from cmbrl.utils.rows import Rows

MAX_COLUMNS = 2_048
SAMPLE_ROWS = 10_000
MOST_DOMAINS, FEWEST_ROWS = 50, 10
"""The largest domains are compared, if they have this many rows."""
QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
FURTHEST = 0.7
"""A span ends this far beyond the training domains at most. For a size that is a factor of 2."""
CLIP = 3.0
MANY_VALUES = 10


@dataclass(frozen=True)
class Share:
    """The share of the rows that have some trait."""

    usual: float = 0.0
    worst: float = 0.0
    """In the training domain that has most."""

    @classmethod
    def of(cls, trait: Array, domains: list[Array]) -> Self:
        usual = float(trait.mean())
        return cls(usual, max([usual, *(float(trait[rows].mean()) for rows in domains)]))


@dataclass(frozen=True)
class Span:
    """The values of some statistic that an ordinary new domain can be expected to have."""

    usual: float
    low: float
    high: float

    @classmethod
    def of(cls, usual: float, by_domain: list[float | None]) -> Self:
        """Take a 99% prediction interval of at most six deviations, which holds all the values."""
        values = [value for value in by_domain if value is not None]
        if len(values) < 2:
            return cls(usual, usual, usual)
        factor = min(special.stdtrit(len(values) - 1, 0.995) * (1 + 1 / len(values)) ** 0.5, 6)
        mean, reach = float(np.mean(values)), float(factor * np.std(values, ddof=1))
        low, high = min(usual, *values), max(usual, *values)
        ends = np.clip([mean - reach, mean + reach], [low - FURTHEST, high], [low, high + FURTHEST])
        return cls(usual, *ends.tolist())

    def beyond(self, value: float) -> float:
        return max(self.low - value, value - self.high, 0)


@dataclass(frozen=True)
class Numbers:
    """The summaries that only a column of numbers has."""

    low: float
    high: float
    quantiles: list[float]
    outside: Share
    """The rows that lie outside the range of the other domains."""
    graded: bool
    """Whether it has many distinct values."""
    whole: bool
    codes: dict[str, Share] = field(default_factory=dict)
    """The values in it that could be taken for a code for "missing"."""
    size: Span | None = None
    size_noise: list[float] = field(default_factory=list)
    """The standard deviation of one row's log size, and its furthest distance from the median."""
    spread: Span | None = None


@dataclass(frozen=True)
class ColumnProfile:
    field: Field
    rows: int
    empty: Share
    unknown: Share
    """Cells that the model could not have read, had their domain been left out of training."""
    means: list[Span]
    """Of each of its scaled values."""
    numbers: Numbers | None


def log_sizes(values: Array) -> Array:
    return np.log(np.abs(values[values != 0]))


def size_of(values: Array) -> float | None:
    """Compute the median logarithm of the values that are not zero. A change of unit adds to it."""
    return float(np.median(sizes)) if len(sizes := log_sizes(values)) else None


def spread_of(values: Array) -> float | None:
    """Compute the logarithm of the range of the middle 80% of the values that are not zero."""
    if len(ordered := np.sort(values[values != 0])) < 2 * FEWEST_ROWS:
        return None
    width = ordered[-1 - len(ordered) // 10] - ordered[len(ordered) // 10]
    return float(np.log(width)) if width > 0 else None


def possible_codes(values: Array) -> list[float]:
    """List the common or extreme values that are spelt like a code for "missing"."""
    distinct, counts = np.unique(values, return_counts=True)
    candidates = {*distinct[:3], *distinct[-3:], *distinct[counts >= max(3, len(values) / 100)]}
    return sorted(float(v) + 0.0 for v in candidates if v in (0, -1) or looks_like_code(v))


def outside(values: Array, low: float, high: float, margin: float = 0.25) -> Array:
    """Mark the values that lie beyond a range by more than that share of it."""
    return (values < low - margin * (high - low)) | (values > high + margin * (high - low))


def profile_columns(reader: Reader, reading: Reading, rows: Rows) -> list[ColumnProfile]:
    """Summarise the training rows, given both as they were read and scaled."""
    columns = [column for column in reader.fields if column.kind != "text"]
    if rows.hints.channels is not None or len(columns) > MAX_COLUMNS:
        return []
    sample = _sample(rows.u.numpy())
    u, scaled = rows.u.numpy()[sample], rows.x[sample].clamp(-CLIP, CLIP).numpy()
    counts = pd.Series(u).value_counts(sort=True)[:MOST_DOMAINS]
    domains = [(u == number).nonzero()[0] for number in counts.index[counts >= FEWEST_ROWS]]
    means = np.stack([scaled.mean(0), *(scaled[part].mean(0) for part in domains)]).T.tolist()
    profiles = []
    for column in columns:
        empty, unknown = reading.gaps(column, sample)
        if column.kind == "category" and len(domains) > 1:
            unknown = unknown | _own_categories(reading.values[sample[:, None], column.columns], u)
        numbers = None
        if column.kind != "category":
            numbers = _numbers(reading.values[:, column.columns[0]].astype(float), sample, domains)
        spans = [Span.of(means[i][0], means[i][1:]) for i in column.columns]
        shares = Share.of(empty, domains), Share.of(unknown, domains)
        profiles.append(ColumnProfile(column, len(sample), *shares, spans, numbers))
    return profiles


def _sample(u: Array) -> Array:
    """Take evenly spaced rows, and fewer of a large domain."""
    each = max(SAMPLE_ROWS // len(np.unique(u)), 5 * FEWEST_ROWS)
    parts = pd.Series(u).groupby(u).indices.values()
    return np.concatenate([part[:: -(-len(part) // each)] for part in parts])


def _own_categories(indicators: Array, u: Array) -> Array:
    """Mark the rows whose category occurs in their own domain alone."""
    present = pd.DataFrame(indicators == 1).groupby(u).any()
    return (indicators[:, present.sum().to_numpy() == 1] == 1).any(1)


def _numbers(whole: Array, sample: Array, domains: list[Array]) -> Numbers | None:
    values = whole[sample]
    known = values[~np.isnan(values)]
    if not len(known):
        return None
    parts = [part[~np.isnan(part)] for part in (values[rows] for rows in domains)]
    beyond = np.zeros(len(values), dtype=bool)
    for rows in domains:
        others = np.delete(values, rows)
        if not np.isnan(others).all():
            beyond[rows] = outside(values[rows], np.nanmin(others), np.nanmax(others))
    size, spread, sizes = size_of(known), spread_of(known), log_sizes(known)
    return Numbers(
        float(np.nanmin(whole)),
        float(np.nanmax(whole)),
        np.quantile(known, QUANTILES).tolist(),
        Share.of(beyond, domains),
        len(np.unique(known)) > MANY_VALUES,
        not (known % 1).any(),
        {repr(code): Share.of(values == code, domains) for code in possible_codes(known)},
        None if size is None else Span.of(size, [size_of(part) for part in parts]),
        [] if size is None else [float(sizes.std()), float(np.abs(sizes - size).max())],
        None if spread is None else Span.of(spread, [spread_of(part) for part in parts]),
    )


PROFILE_CLASSES = (ColumnProfile, Field, Numbers, Share, Span)
