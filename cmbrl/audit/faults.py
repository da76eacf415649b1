"""Compare the columns of new rows with their training profiles, and name the likely faults."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import special

from cmbrl.inputs import profile as summaries
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.outliers import looks_like_code
from cmbrl.inputs.profile import ColumnProfile, Numbers, Share, nonzero, outside
from cmbrl.inputs.reader import Reading
from cmbrl.utils.privacy import MIN_PEOPLE

ABSENT, EMPTY, UNKNOWN = "absent", "empty", "unknown categories"
CODE, SCALE, RANGE = "code for missing", "unit or scale", "out of range"
SHIFT, SWAPPED = "shifted", "swapped"
LEVEL = 1e-3
MIN_FACTOR, SURE_FACTOR = np.log(1.7), np.log(4)
"""A change of scale is listed from the first, and is no other population's from the second."""
MIN_ROWS = 50
"""With fewer, one value in all rows may be one subject's, and quantiles say little."""


@dataclass(frozen=True)
class Fault:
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
    examples: list[int] = field(default_factory=list)
    """The positions of some rows that show it."""


def column_faults(
    profile: ColumnProfile, reading: Reading, rows: Array, x: Array, design_effect: float
) -> list[Fault]:
    """Check the rows at those positions of the reading. `x` holds their scaled values.

    A few people may be unusual by chance, so the tests of the values count `design_effect` rows as
    one. Empty cells and codes are faults whoever has them.
    """
    empty, unknown = reading.gaps(profile.field, rows)
    found = [_empty(profile, empty), _unknown(profile, unknown, reading)]
    if (numbers := profile.numbers) is not None:
        values = reading.values[rows, profile.field.columns[0]].astype(float)
        if code := _code(numbers, values, profile.rows):
            values = np.where(np.asarray(code.cells), np.nan, values)
        found += [code, _unusual_values(numbers, values, profile.rows, design_effect)]
    faults = [fault for fault in found if fault]
    return faults or [fault for fault in [_shift(profile, x, design_effect)] if fault]


def swapped(
    profiles: list[ColumnProfile], suspects: list[str], reading: Reading, rows: Array
) -> dict[str, str]:
    """Pair suspect columns with others, where each has the other's training quantiles."""
    if len(rows) < MIN_ROWS or not suspects:
        return {}
    names, now, before = [], [], []
    for profile in profiles:
        values = reading.values[rows, profile.field.columns[0]].astype(float)
        if profile.numbers and len(known := values[~np.isnan(values)]) >= MIN_ROWS:
            names.append(profile.field.name)
            now.append(np.quantile(known, summaries.QUANTILES[1:-1]))
            before.append(profile.numbers.quantiles[1:-1])
    if not names:
        return {}
    distances = np.abs(np.array(now)[:, None] - before).sum(2)
    nearest, found = distances.argmin(1), dict[str, str]()
    resembles = 4 * distances.min(1) < distances.diagonal()
    for i, j in enumerate(nearest):
        if names[i] in suspects and resembles[i] and resembles[j] and nearest[j] == i:
            found |= {names[i]: names[j], names[j]: names[i]}
    return found


def beyond_chance(trait: Array, rate: float, design_effect: float) -> bool:
    """Whether more rows have a trait than that rate explains, by a binomial test."""
    count, rows = trait.sum() / design_effect, len(trait) / design_effect
    return bool(count and special.betainc(count, rows - count + 1, rate) < LEVEL)


def _excess(
    trait: Array, usual: Share, margin: float, training_rows: int, design_effect: float = 1.0
) -> tuple[bool, bool]:
    """Whether a trait is commoner than in training, and than in any domain to be expected."""

    def exceeds(bound: float, rate: float) -> bool:
        unlikely = beyond_chance(trait, max(rate, 0.1 / training_rows), design_effect)
        return bool(trait.mean() >= min(bound + margin, 0.99) and unlikely)

    expected = usual.worst + (usual.worst - usual.usual) / 2
    return exceeds(usual.usual, usual.usual), usual.worst < 0.9 and exceeds(expected, usual.worst)


def _beside(usual: Share) -> str:
    worst = f", and {usual.worst:.0%} in one domain" * (usual.worst > usual.usual + 0.05)
    return f"Training had {usual.usual:.0%}{worst}."


def _empty(profile: ColumnProfile, empty: Array) -> Fault | None:
    if empty.sum() < MIN_PEOPLE:
        return None
    common, extreme = _excess(empty, profile.empty, 0.25, profile.rows)
    evidence = f"It is empty in {empty.mean():.0%} of the rows. {_beside(profile.empty)}"
    return Fault(EMPTY, float(empty.mean()), extreme, evidence) if common else None


def _unknown(profile: ColumnProfile, unknown: Array, reading: Reading) -> Fault | None:
    if not unknown.any():
        return None
    common, extreme = _excess(unknown, profile.unknown, 0.05, profile.rows)
    extreme = extreme and unknown.mean() > 2 * profile.unknown.worst
    is_category = profile.field.kind == "category"
    what = "categories that it does not know" if is_category else "words, not numbers"
    if examples := reading.unknown[profile.field.name].examples:
        what += f", such as {examples}"
    evidence = f"{unknown.mean():.0%} of the rows hold {what}. The model reads them as missing."
    return Fault(UNKNOWN, float(unknown.mean()), extreme, evidence) if common else None


def _code(numbers: Numbers, values: Array, training_rows: int) -> Fault | None:
    """Find a value like -999 or 0 that stands apart, or is far commoner than it was."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    ends, found = [numbers.quantiles[0], numbers.quantiles[-1]], []
    for code in summaries.possible_codes(distinct, counts):
        cells, usual = values == code, numbers.codes.get(repr(code), Share())
        others = np.append(distinct[distinct != code], ends)
        apart = np.abs(others - code).min() > (0.1 if numbers.graded else 0.99) * np.ptp(others)
        apart = apart and not numbers.bounds[0] <= code <= numbers.bounds[1]
        common, extreme = _excess(cells, usual, 0.05, training_rows)
        beside = max(counts[np.abs(distinct - code).argsort()[1:3]], default=0)
        spike = numbers.graded and cells.sum() >= max(MIN_PEOPLE, 2 * beside)
        alone = code == 0 and len(distinct) == 1 and (spike or cells.sum() >= MIN_ROWS)
        # More of the zeros that were common in training are likely real, unless nothing else is.
        extreme = extreme and (alone or usual.usual <= 0.02 or code not in (0, -1))
        if apart or (common and (spike or alone) and (extreme or usual.usual <= 0.02 or alone)):
            evidence = (
                f"It is {code:g} in {cells.sum():,} of {len(values):,} rows, which may be a code "
                f"for 'missing'. {_beside(usual)} The model reads it as a number."
            )
            sentinel = apart and looks_like_code(code) and not _among(distinct, code, ends)
            share = float(cells.mean())
            found.append(Fault(CODE, share, bool(apart or extreme), evidence, cells, sentinel))
    return max(found, key=lambda fault: fault.share, default=None)


def _among(distinct: Array, code: float, ends: list[float]) -> bool:
    """Whether other values lie further from the training range than the code does."""
    distances = np.abs(distinct - distinct.clip(ends[0], ends[1]))
    return any(
        not looks_like_code(value) for value in distinct[distances > distances[distinct == code]]
    )


def _unusual_values(
    numbers: Numbers, values: Array, training_rows: int, design_effect: float
) -> Fault | None:
    """Run the checks from the one that names a cause to the vaguest. Any makes it extreme."""
    checks = (check(numbers, values, training_rows, design_effect) for check in (_range, _tails))
    found = [fault for fault in (_scale(numbers, values, design_effect), *checks) if fault]
    extreme = [fault for fault in found if fault.extreme]
    if extreme and found[0].problem == SCALE:
        return replace(found[0], extreme=True)
    return next(iter(extreme or found), None)


def _scale(numbers: Numbers, values: Array, design_effect: float) -> Fault | None:
    """Find a change of unit, which moves the values' size and their spread the same way."""
    cells = nonzero(values)
    size, spread = summaries.size_of(known := values[cells]), summaries.spread_of(known)
    if size is None or numbers.size is None:
        return None
    unheard_of = outside(known, numbers.quantiles[0], numbers.quantiles[-1]).mean() >= 0.25
    if numbers.whole and not (known % 1).any() and not unheard_of:
        return None  # Whole numbers that training had too, such as those of one month.
    moved, chance = size - numbers.size.usual, max(len(known) / design_effect, 1) ** -0.5
    odd_size = numbers.size.beyond(size) > 4 * numbers.size_deviation * (chance + chance**2)
    odd = odd_size and abs(moved) > MIN_FACTOR
    sure = odd_size and abs(moved) > SURE_FACTOR
    if spread is not None and numbers.spread is not None:
        widened = (spread - numbers.spread.usual) * np.sign(moved)
        odd_spread = numbers.spread.beyond(spread) > 3 * chance and widened > MIN_FACTOR
        odd_spread = odd_spread and numbers.size.beyond(size) > 0
        odd = (odd and widened > MIN_FACTOR / 2) or (odd_spread and abs(moved) > widened / 2)
        sure = sure or (odd and min(abs(moved), widened) > SURE_FACTOR)
    if not (odd or sure):
        return None
    times, way = np.exp(abs(moved)), "larger" if moved > 0 else "smaller"
    evidence = (
        f"Its values are about {times:,.{int(times < 10)}f} times {way} than in training. "
        f"{_medians(numbers, values)}Some or all may be in another unit."
    )
    return Fault(SCALE, float(cells.mean()), bool(sure), evidence, cells)


def _medians(numbers: Numbers, values: Array) -> str:
    now, before = np.nanmedian(values), numbers.quantiles[3]
    return f"The median is {now:.4g}, and was {before:.4g}. " if now and before else ""


def _range(
    numbers: Numbers, values: Array, training_rows: int, design_effect: float
) -> Fault | None:
    low, high = numbers.bounds
    if not (cells := outside(values, low, high)).any():
        return None
    furthest = values[np.nanargmax(np.abs(values - (low + high) / 2))]
    evidence = (
        f"{cells.sum():,} of {len(values):,} rows lie well outside the training range, about "
        f"{numbers.quantiles[0]:.4g} to {numbers.quantiles[-1]:.4g}. The furthest value is "
        f"{furthest:.4g}."
    )
    # One far value is enough, unless the training domains lie outside each other's ranges too.
    # How far that is grows with the weight of the column's tails.
    middle = numbers.quantiles[-2] - numbers.quantiles[1]
    far = middle and outside(furthest, low, high, (high - low) / middle)
    far = far and not numbers.outside.usual
    extreme = far or _excess(cells, numbers.outside, 0.01, training_rows, design_effect)[1]
    return Fault(RANGE, float(cells.mean()), bool(extreme), evidence, cells)


def _tails(
    numbers: Numbers, values: Array, training_rows: int, design_effect: float
) -> Fault | None:
    """Find many different values where training had hardly any."""
    (low, high), sized = numbers.tails, nonzero(values)
    sides = (f"below {low:.4g}", values < low), (f"above {high:.4g}", values > high)
    for (where, beyond), usual in zip(sides, numbers.in_tails, strict=True):
        # Repeats of a few values may be the rows of a few subjects.
        if len(np.unique(values[cells := beyond & sized])) < MIN_PEOPLE:
            continue
        least = Share(max(usual.usual, summaries.TAIL), max(usual.worst, summaries.TAIL))
        if _excess(cells, least, 0.15, training_rows, design_effect)[1]:
            evidence = (
                f"{cells.mean():.0%} of the rows lie {where}, where training had hardly any. "
                f"{_medians(numbers, values)}"
            ).strip()
            return Fault(SHIFT, float(cells.mean()), True, evidence, cells)
    return None


def _shift(profile: ColumnProfile, x: Array, design_effect: float) -> Fault | None:
    means = x[:, profile.field.columns].clip(-summaries.CLIP, summaries.CLIP).mean(0).tolist()
    beyond = max(span.beyond(mean) for span, mean in zip(profile.means, means, strict=True))
    if beyond < 0.3 + 4 * (design_effect / len(x)) ** 0.5:
        return None
    evidence = "Its values differ from training by more than the training domains differ."
    return Fault(SHIFT, 1.0, False, evidence)
