"""Compare a column of new rows with its training profile, and name the likely fault.

Every check has one form: a statistic of the new rows against its range over the training domains.
`Share.is_exceeded` tests a share of the rows, and `Span.excludes` any other statistic.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cmbrl.audit.new_rows import NewRows
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.profile import (
    CLIP,
    QUANTILES,
    TAIL,
    ColumnProfile,
    Numbers,
    Share,
    log_size,
    nonzero,
    outside,
    possible_codes,
)
from cmbrl.inputs.scaler import looks_like_code
from cmbrl.utils.privacy import MIN_PEOPLE

ABSENT, EMPTY, EMPTY_ROW, UNKNOWN = "absent", "empty", "empty row", "unknown categories"
CODE, SCALE, RANGE = "code for missing", "unit or scale", "out of range"
SHIFT, SWAPPED, SHORTCUT, UNLIKE = "shifted", "swapped", "shortcut changed", "unlike training"

SMALL_SHARE, LARGE_SHARE = 0.05, 0.3
"""The least rise in the share of values that should not occur, and of those that ordinarily do."""
MIN_CHANGE = 0.2
"""The least change of a standardised mean."""
MIN_FACTOR, SURE_FACTOR = 1.7, 4
"""A change of scale is reported from the first factor, and is extreme from the second."""
MIN_ROWS = 50
"""With fewer, one value in all rows may be one subject's, and quantiles say little."""


@dataclass(frozen=True)
class Fault:
    """What a check has found, before it is known whether that matters to the model."""

    problem: str
    share: float
    """Of the rows."""
    extreme: bool
    """Whether it goes well beyond anything in the training domains."""
    evidence: str
    """It may quote cells, so no model stores it."""
    cells: Array | None = None
    """Marks the rows whose value is in doubt. None if the model reads no value there."""
    sentinel: bool = False
    """Whether those cells hold a code like -999 that no measurement of this column can be."""
    examples: Sequence[int] = ()
    """The positions of some rows that show it."""


def column_faults(profile: ColumnProfile, new: NewRows, design_effect: float) -> list[Fault]:
    """Run the checks of one column.

    A few people may be unusual by chance, so the tests of the values count `design_effect` rows as
    one. Empty cells and codes are faults whoever has them.
    """
    empty, unknown = new.reading.gaps(profile.field, new.rows)
    found = [_empty(profile, empty), _unknown(profile, unknown, new)]
    if profile.numbers is not None:
        values = new.values_of(profile.field)
        if code := _code(profile.numbers, values):
            values[code.cells] = np.nan
        found += [code, _unusual_values(profile.numbers, values, design_effect)]
    if not any(found):
        found = [_shifted_mean(profile, new.sample.numpy(), design_effect)]
    return [fault for fault in found if fault]


def has_odd_cell(profile: ColumnProfile, new: NewRows) -> bool:
    """Whether a cell cannot be read, or lies beyond the usual values of training."""
    if profile.field.name in new.reading.unknown or profile.numbers is None:
        return profile.field.name in new.reading.unknown
    low, *_, high = profile.numbers.quantiles
    return any(value < low or value > high for value in new.values_of(profile.field).tolist())


def swapped(profiles: list[ColumnProfile], faulty: set[str], new: NewRows) -> dict[str, str]:
    """Pair faulty columns with others, where each has the other's training quantiles."""
    names, now, before = [], [], []
    for profile in profiles if faulty else []:
        values = new.values_of(profile.field)
        if profile.numbers and np.count_nonzero(~np.isnan(values)) >= MIN_ROWS:
            names.append(profile.field.name)
            now.append(np.nanquantile(values, QUANTILES[1:-1]))
            before.append(profile.numbers.quantiles[1:-1])
    if not names:
        return {}
    distances = np.abs(np.array(now)[:, None] - before).sum(2)
    resembles_another = np.flatnonzero(4 * distances.min(1) < distances.diagonal())
    nearest = {i: distances[i].argmin() for i in resembles_another}
    pairs = [(names[i], names[j]) for i, j in nearest.items() if nearest.get(j) == i]
    return dict(pair for pair in pairs if faulty.intersection(pair))


def _in_training(share: Share) -> str:
    if share.worst > share.usual + SMALL_SHARE:
        return f"Training had {share.usual:.0%}, and {share.worst:.0%} in one domain."
    return f"Training had {share.usual:.0%}."


def _empty(profile: ColumnProfile, empty: Array) -> Fault | None:
    if empty.sum() < MIN_PEOPLE or not profile.empty.pooled.is_exceeded(empty, LARGE_SHARE):
        return None
    evidence = f"It is empty in {empty.mean():.0%} of the rows. {_in_training(profile.empty)}"
    return Fault(EMPTY, empty.mean(), profile.empty.is_exceeded(empty, LARGE_SHARE), evidence)


def _unknown(profile: ColumnProfile, unknown: Array, new: NewRows) -> Fault | None:
    if not profile.unknown.pooled.is_exceeded(unknown, SMALL_SHARE):
        return None
    is_category = profile.field.kind == "category"
    what = "categories that it does not know" if is_category else "words, not numbers"
    if examples := new.reading.unknown[profile.field.name].examples:
        what += f", such as {examples}"
    evidence = f"{unknown.mean():.0%} of the rows hold {what}. The model reads them as missing."
    extreme = profile.unknown.is_exceeded(unknown, SMALL_SHARE)
    return Fault(UNKNOWN, unknown.mean(), extreme, evidence)


def _code(numbers: Numbers, values: Array) -> Fault | None:
    """Find the commonest value like -999 or 0 that lies apart, is a new spike, or is all."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    codes = possible_codes(distinct, counts)
    ordinary = np.append(distinct[~np.isin(distinct, codes)], numbers.quantiles)
    for code in sorted(codes, key=lambda code: -counts[distinct.searchsorted(code)]):
        cells, usual = values == code, numbers.codes.get(repr(code), Share())
        has_gap = np.abs(ordinary - code).min() > 0.1 * np.ptp(ordinary)
        apart = bool(has_gap and not numbers.bounds[0] <= code <= numbers.bounds[1])
        neighbours = max(counts[np.abs(distinct - code).argsort()[1:3]], default=0)
        spike = numbers.graded and cells.sum() >= max(MIN_PEOPLE, 2 * neighbours)
        fills = len(distinct) == 1 and (spike or cells.sum() >= MIN_ROWS)
        # More of a value that was common in training is likely real, unless nothing else is left.
        suspicious = fills or (spike and usual.usual < SMALL_SHARE)
        if apart or (suspicious and usual.pooled.is_exceeded(cells, SMALL_SHARE)):
            evidence = (
                f"It is {code:g} in {cells.sum():,} of {len(values):,} rows, which may be a code "
                f"for 'missing'. {_in_training(usual)} The model reads it as a number."
            )
            extreme = apart or usual.is_exceeded(cells, SMALL_SHARE)
            is_outermost = not ordinary.min() < code < ordinary.max()
            sentinel = apart and is_outermost and looks_like_code(code)
            return Fault(CODE, cells.mean(), extreme, evidence, cells, sentinel)
    return None


def _unusual_values(numbers: Numbers, values: Array, design_effect: float) -> Fault | None:
    """Report the check that best names the cause. A change of scale explains the other two."""
    checks = (check(numbers, values, design_effect) for check in (_scale, _range, _tails))
    found = [fault for fault in checks if fault]
    extreme = [fault for fault in found if fault.extreme]
    if extreme and found[0].problem == SCALE:
        return replace(found[0], extreme=True)
    return next(iter(extreme or found), None)


def _scale(numbers: Numbers, values: Array, design_effect: float) -> Fault | None:
    """Find a change of unit, which multiplies the typical size of the values."""
    cells = nonzero(values)
    known = values[cells]
    size = log_size(known)
    if size is None or numbers.size is None:
        return None
    unheard_of = outside(known, numbers.quantiles[0], numbers.quantiles[-1])
    if numbers.whole and not (known % 1).any() and unheard_of.mean() < LARGE_SHARE:
        return None  # Whole numbers that training had too, such as those of one month.
    standard_error = numbers.size_deviation / max(len(known) / design_effect, 1) ** 0.5
    factor = float(np.exp(abs(size - numbers.size.usual)))
    if factor < MIN_FACTOR or not numbers.size.excludes(size, standard_error):
        return None
    evidence = (
        f"Its values are about {factor:,.{1 if factor < 10 else 0}f} times "
        f"{'larger' if size > numbers.size.usual else 'smaller'} than in training. "
        f"{_medians(numbers, values)}Some or all may be in another unit."
    )
    return Fault(SCALE, cells.mean(), factor > SURE_FACTOR, evidence, cells)


def _range(numbers: Numbers, values: Array, design_effect: float) -> Fault | None:
    """Find values beyond the bounds that hold all of training's."""
    low, high = numbers.bounds
    cells = outside(values, low, high)
    if not cells.any():
        return None
    furthest = values[np.nanargmax(np.abs(values - (low + high) / 2))]
    evidence = (
        f"{cells.sum():,} of {len(values):,} rows lie well outside the training range, about "
        f"{numbers.quantiles[0]:.4g} to {numbers.quantiles[-1]:.4g}. The furthest value is "
        f"{furthest:.4g}."
    )
    extreme = numbers.outside.is_exceeded(cells, TAIL, design_effect)
    # One far value is enough, unless the training domains lie outside each other's ranges too.
    # The heavier the column's tails are, the further it must lie.
    middle = numbers.quantiles[-2] - numbers.quantiles[1]
    if middle and not numbers.outside.usual:
        extreme |= bool(outside(furthest, low, high, margin=(high - low) / middle))
    return Fault(RANGE, cells.mean(), extreme, evidence, cells)


def _tails(numbers: Numbers, values: Array, design_effect: float) -> Fault | None:
    """Find many different values where training had hardly any."""
    low, high = numbers.tails
    sides = {f"below {low:.4g}": values < low, f"above {high:.4g}": values > high}
    for (where, beyond), usual in zip(sides.items(), numbers.in_tails, strict=True):
        cells = beyond & nonzero(values)
        varied = len(np.unique(values[cells])) >= MIN_PEOPLE  # Repeats may be a few subjects' rows.
        # The margin is shared between the two tails.
        if varied and usual.at_least(TAIL).is_exceeded(cells, LARGE_SHARE / 2, design_effect):
            evidence = f"{cells.mean():.0%} of the rows lie {where}, where training had hardly any."
            evidence = f"{evidence} {_medians(numbers, values)}".strip()
            return Fault(SHIFT, cells.mean(), True, evidence, cells)
    return None


def _medians(numbers: Numbers, values: Array) -> str:
    now, before = np.nanmedian(values), numbers.quantiles[QUANTILES.index(0.5)]
    return f"The median is {now:.4g}, and was {before:.4g}. " if now and before else ""


def _shifted_mean(profile: ColumnProfile, x: Array, design_effect: float) -> Fault | None:
    means = x[:, profile.field.columns].clip(-CLIP, CLIP).mean(0).tolist()
    standard_error = (design_effect / len(x)) ** 0.5
    for span, mean in zip(profile.means, means, strict=True):
        if span.excludes(mean, standard_error, MIN_CHANGE):
            evidence = "Its values differ from training by more than the training domains differ."
            return Fault(SHIFT, 1.0, False, evidence)
    return None
