"""Describe the training columns: notes for the user, and a profile for the audit.

The audit of new rows compares with these summaries. Several people stand behind each of them.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special

from cmbrl.errors import listing
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.reader import Field, Reader, Reading
from cmbrl.inputs.scaler import looks_like_code
from cmbrl.utils.groups import MIN_GROUPS
from cmbrl.utils.privacy import MIN_PEOPLE, pooled_quantiles
from cmbrl.utils.rows import Rows

MAX_COLUMNS, MAX_ROWS = 2_048, 10_000
MAX_DOMAINS, MIN_DOMAIN_ROWS = 50, 10
"""The largest domains are compared, if they have this many rows."""
QUANTILES = (0, 0.05, 0.25, 0.5, 0.75, 0.95, 1)
TAIL = 0.01
CLIP = 3.0
"""Standard deviations, at which a value is cut off before it enters a mean."""
SAMPLE_ROWS = 20_000
MAX_COUNTED_COLUMNS = 2_048


@dataclass(frozen=True)
class Share:
    """The share of the training rows that have some trait."""

    usual: float = 0.0
    worst: float = 0.0
    """In the training domain that has most."""

    @property
    def pooled(self) -> "Share":
        """The same share, without regard to the domains."""
        return Share(self.usual, self.usual)

    def at_least(self, share: float) -> "Share":
        return Share(max(self.usual, share), max(self.worst, share))

    def is_exceeded(self, trait: Array, margin: float, design_effect: float = 1.0) -> bool:
        """Test whether more of some rows have the trait than a new domain can be expected to.

        Such a domain may lie half as far again from the usual share as the worst one did. The rows
        must go beyond that by the `margin` of all other rows, and pass a binomial test at 0.1%.
        """
        limit = self.worst + (self.worst - self.usual) / 2
        if not trait.any() or trait.mean() < limit + margin * (1 - limit):
            return False
        count, rows = trait.sum() / design_effect, len(trait) / design_effect
        return bool(special.betainc(count, rows - count + 1, max(self.worst, 1 / MAX_ROWS)) < 1e-3)


@dataclass(frozen=True)
class Span:
    """The range that a statistic can be expected to have in an ordinary new domain."""

    usual: float
    low: float
    high: float

    @classmethod
    def of(cls, usual: float, by_domain: list[float | None]) -> Self:
        """Take a 99% prediction interval that holds all the values, and ends within 0.7 of them.

        For a logarithm that is a factor of 2. The ends are rounded outward, since a domain may be
        one person.
        """
        values = [value for value in by_domain if value is not None]
        if len(values) < 2:
            return cls(usual, usual, usual)
        factor = min(special.stdtrit(len(values) - 1, 0.995) * (1 + 1 / len(values)) ** 0.5, 6)
        mean, reach = float(np.mean(values)), float(factor * np.std(values, ddof=1))
        lowest, highest = min(usual, *values), max(usual, *values)
        low = np.clip(mean - reach, lowest - 0.7, lowest)
        high = np.clip(mean + reach, highest, highest + 0.7)
        return cls(usual, float(np.floor(20 * low)) / 20, float(np.ceil(20 * high)) / 20)

    def excludes(self, value: float, standard_error: float, margin: float = 0.0) -> bool:
        """Test whether a value lies outside by more than a margin and four standard errors."""
        return bool(max(self.low - value, value - self.high) > margin + 4 * standard_error)


class DomainSample(NamedTuple):
    """The people and the domains of the rows that are summarised."""

    person: Array
    domains: list[Array]
    """The positions of each domain's rows."""

    def enough(self, trait: Array) -> bool:
        """Whether so many people have a trait that a model may store it."""
        return len(pd.unique(self.person[trait])) >= MIN_PEOPLE

    def share(self, trait: Array) -> Share:
        if not self.enough(trait):
            return Share()
        usual = float(trait.mean())
        return Share(usual, max([usual, *(float(trait[rows].mean()) for rows in self.domains)]))


@dataclass(frozen=True)
class Numbers:
    """The summaries that only a column of numbers has."""

    quantiles: list[float]
    """At the levels `QUANTILES`. Each is the mean of several people."""
    bounds: list[float]
    """A coarse range that holds all the values."""
    outside: Share
    """The rows that lie well outside the range of the other domains."""
    tails: list[float]
    """Where the lowest and the highest `TAIL` of the values that are not zero begin."""
    in_tails: list[Share]
    """The rows that lie in each of the other domains' tails."""
    graded: bool
    """Whether it has many distinct values."""
    whole: bool
    """Whether all its values are whole numbers."""
    codes: dict[str, Share]
    """The values in it that could be taken for a code for "missing"."""
    size: Span | None
    """Of `log_size`. None if too few people have a value other than zero."""
    size_deviation: float
    """The standard deviation of one row's log size."""


@dataclass(frozen=True)
class ColumnProfile:
    """The summaries of one of the user's columns."""

    field: Field
    empty: Share
    unknown: Share
    """Cells that the model could not have read, had their domain been left out of training."""
    means: list[Span]
    """Of each of its scaled values."""
    numbers: Numbers | None


def log_size(values: Array) -> float | None:
    """Compute the interquartile mean of the log sizes of values that are not zero."""
    sizes = np.sort(np.abs(values))
    cut = len(sizes) // 4
    return float(np.log(sizes[cut : len(sizes) - cut]).mean()) if len(sizes) else None


def nonzero(values: Array) -> Array:
    """Mark the known values other than zero, which is the same in every unit and often a code."""
    return np.abs(values) > 0


def possible_codes(distinct: Array, counts: Array) -> list[float]:
    """List the common or extreme values that are spelt like a code for "missing"."""
    candidates = {*distinct[:3], *distinct[-3:], *distinct[counts >= max(3, counts.sum() / 100)]}
    return sorted(float(v) + 0.0 for v in candidates if v in (0, -1) or looks_like_code(v))


def outside(values: Array, low: float, high: float, margin: float = 0.0) -> Array:
    """Mark the values that lie beyond a range by more than that share of it."""
    return (values < low - margin * (high - low)) | (values > high + margin * (high - low))


def profile_columns(reader: Reader, reading: Reading, rows: Rows) -> list[ColumnProfile]:
    """Summarise the training rows, given both as they were read and scaled."""
    columns = [column for column in reader.fields if column.kind != "text"]
    if rows.hints.channels is not None or len(columns) > MAX_COLUMNS:
        return []
    chosen = _choose_rows(rows.u.numpy())
    u, scaled = rows.u.numpy()[chosen], rows.x[chosen].clamp(-CLIP, CLIP).numpy()
    counts = pd.Series(u).value_counts(sort=True)[:MAX_DOMAINS]
    domains = [(u == number).nonzero()[0] for number in counts.index[counts >= MIN_DOMAIN_ROWS]]
    sample = DomainSample(rows.group.numpy()[chosen], domains)
    means = np.stack([scaled.mean(0), *(scaled[part].mean(0) for part in domains)]).T.tolist()
    profiles = []
    for column in columns:
        empty, unknown = reading.gaps(column, chosen)
        if column.kind == "category" and len(domains) > 1:
            unknown = unknown | _own_categories(reading.values[chosen[:, None], column.columns], u)
        numbers = None
        if column.kind == "number" and scaled[:, column.columns[0]].any():
            values = reading.values[:, column.columns[0]].astype(float)
            numbers = _numbers(values, chosen, sample)
        spans = [Span.of(means[i][0], means[i][1:]) for i in column.columns]
        shares = sample.share(empty), sample.share(unknown)
        profiles.append(ColumnProfile(column, *shares, spans, numbers))
    return profiles


def covering(profiles: list[ColumnProfile], reading: Reading) -> list[ColumnProfile]:
    """Widen the bounds to hold more rows of the training domains, such as the validation rows."""

    def widened(profile: ColumnProfile) -> ColumnProfile:
        values = reading.values[:, profile.field.columns[0]].astype(float)
        numbers = profile.numbers
        if numbers is None or np.isnan(values).all():
            return profile
        low, high = _bounds(values, numbers.quantiles[0], numbers.quantiles[-1])
        bounds = [min(low, numbers.bounds[0]), max(high, numbers.bounds[1])]
        return replace(profile, numbers=replace(numbers, bounds=bounds))

    return list(map(widened, profiles))


def _choose_rows(u: Array) -> Array:
    """Take evenly spaced rows, and fewer of a large domain."""
    each = max(MAX_ROWS // len(np.unique(u)), 5 * MIN_DOMAIN_ROWS)
    parts = pd.Series(u).groupby(u).indices.values()
    return np.concatenate([part[:: -(-len(part) // each)] for part in parts])


def _own_categories(indicators: Array, u: Array) -> Array:
    """Mark the rows whose category occurs in their own domain alone."""
    present = pd.DataFrame(indicators == 1).groupby(u).any()
    return (indicators[:, present.sum().to_numpy() == 1] == 1).any(1)


def _numbers(every_row: Array, chosen: Array, sample: DomainSample) -> Numbers | None:
    values = every_row[chosen]
    known, sized = ~np.isnan(values), nonzero(values)
    if not sample.enough(known):
        return None
    quantiles = pooled_quantiles(values, sample.person, QUANTILES).tolist()
    distinct, counts = np.unique(values[known], return_counts=True)
    codes = {repr(code): sample.share(values == code) for code in possible_codes(distinct, counts)}
    tails, size, size_deviation = [quantiles[0], quantiles[-1]], None, 0.0
    if sample.enough(sized):
        tails = pooled_quantiles(values[sized], sample.person[sized], [TAIL, 1 - TAIL]).tolist()
        by_domain = [log_size(values[rows[sized[rows]]]) for rows in sample.domains]
        size = Span.of(log_size(values[sized]) or 0.0, by_domain)
        size_deviation = float(np.log(np.abs(values[sized])).std())
    below, above, beyond = _against_other_domains(values, sample.domains)
    below |= values < tails[0]
    above |= values > tails[1]
    return Numbers(
        quantiles=quantiles,
        bounds=_bounds(every_row, quantiles[0], quantiles[-1]),
        outside=sample.share(beyond & sized),
        tails=tails,
        in_tails=[sample.share(below & sized), sample.share(above & sized)],
        graded=len(distinct) > 10,
        whole=not (distinct % 1).any(),
        codes={code: share for code, share in codes.items() if share.usual},
        size=size,
        size_deviation=size_deviation,
    )


def _against_other_domains(values: Array, domains: list[Array]) -> tuple[Array, Array, Array]:
    """Mark the rows in the lower tail, in the upper tail, and well outside of the other domains."""
    below, above, beyond = np.zeros((3, len(values)), dtype=bool)
    for rows in domains:
        others = np.delete(values, rows)
        if len(others := np.sort(others[nonzero(others)])):
            cut = int(TAIL * len(others))
            below[rows] = values[rows] < others[cut]
            above[rows] = values[rows] > others[-1 - cut]
            beyond[rows] = outside(values[rows], others[0], others[-1], 0.25)
    return below, above, beyond


def _bounds(values: Array, low: float, high: float) -> list[float]:
    """Widen a range at each end by 1/4, 1, 4, 16... times its width, until it holds the values."""
    width = high - low or abs(high) or 1.0
    needed = np.array([low - np.nanmin(values), np.nanmax(values) - high]) / width
    margins = 4 ** np.ceil(np.emath.logn(4, needed.clip(min=0.25)))
    return [float(low - margins[0] * width), float(high + margins[1] * width)]


PROFILE_CLASSES = (ColumnProfile, Field, Numbers, Share, Span)


def training_notes(rows: Rows, reader: Reader, remarks: dict[int, str]) -> list[str]:
    """List what the user should know about the scaled training rows.

    `remarks` are the scaler's, by column.
    """
    names = reader.names
    columns: dict[str, list[str]] = {}
    for column, remark in remarks.items():
        columns.setdefault(remark, []).append(names[column])
    notes = [f"In column {listing(found)}, {remark}" for remark, found in columns.items()]
    if reader.sources is not None and (markers := _domain_markers(rows, reader.sources)):
        given = reader.given_names or names
        notes.append(
            f"One value in each domain, so it merely repeats the domain, and says little in a "
            f"new one: {listing(given[source] for source in markers)}. Consider data.drop."
        )
    if (groups := len(rows.group.unique())) < min(MIN_GROUPS, len(rows)):
        notes.append(
            f"There are only {groups} training groups, so the blanket's tests count rows, and "
            "their p-values are too small."
        )
    return notes


def zero_notes(values: Array, rows: Rows, reader: Reader) -> list[str]:
    """Name the columns whose zeros may stand for "missing", and the domain that has most."""
    if reader.sources is None or rows.hints.channels is not None:
        return []
    notes = []
    sample = values[:: len(values) // SAMPLE_ROWS + 1]
    for column, name in enumerate(reader.names):
        if _zeros_look_missing(sample[:, column]):
            zero = pd.Series(values[:, column] == 0)
            shares = zero.groupby(rows.u.numpy()).mean()
            worst = f", and {shares.max():.0%} of those of {rows.domains[shares.idxmax()]!r}"
            where = worst if len(shares) > 1 else ""
            notes.append(
                f"Column {name!r} is 0 in {zero.sum():,} training rows{where}. "
                "That lies far from its other values, and may be a code for 'missing'. It is read "
                "as a number. If it is missing, empty its cells."
            )
    return notes


def _domain_markers(rows: Rows, sources: list[int]) -> list[int]:
    """List the user's columns that are constant within each domain, and differ between them."""
    if not 2 <= len(rows.u.unique()) <= len(rows) / 2:
        return []
    by_domain = pd.DataFrame(rows.x.numpy(), copy=False).groupby(rows.u.numpy())
    low, high = by_domain.min(), by_domain.max()
    is_constant = (low == high).all().groupby(np.array(sources)).all()
    differs = (low.min() < low.max()).groupby(np.array(sources)).any()
    return list(is_constant.index[is_constant & differs])


def _zeros_look_missing(values: Array) -> bool:
    """Whether zero lies far below many other values, as a cholesterol level of 0 does."""
    if np.count_nonzero(values == 0) < 2:
        return False
    rest = values[(values != 0) & ~np.isnan(values)]
    if len(np.unique(rest)) <= 10:
        return False
    return bool(rest.min() > rest.std() / 2 and rest.mean() > 3 * rest.std())


def empty_cells(reader: Reader, reading: Reading, rows: Rows) -> tuple[pd.DataFrame, pd.Series]:
    """Count each domain's empty cells, in the columns that have any, and each domain's rows."""
    u, domains, counts = rows.u.numpy(), rows.domains, {}
    for field in reader.fields[:MAX_COUNTED_COLUMNS]:
        if (empty := reading.gaps(field, slice(None))[0]).any():
            counts[field.name] = np.bincount(u[empty], minlength=len(domains))
    return pd.DataFrame(counts, domains), pd.Series(np.bincount(u, minlength=len(domains)), domains)


def missing_by_domain(
    parts: list[tuple[pd.DataFrame, pd.Series]],
) -> dict[str, dict[str, list[int]]]:
    """Add up several results of `empty_cells`, as [empty, rows] by column and domain."""
    empty, rows = (pd.concat(own).groupby(level=0).sum() for own in zip(*parts, strict=True))
    return {
        str(name): {str(domain): [int(n), int(rows[domain])] for domain, n in counts.items() if n}
        for name, counts in empty.items()
    }
