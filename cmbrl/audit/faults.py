"""Compare one column of new rows with its training profile, and name the likely fault."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

from cmbrl.inputs import profile as summaries
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.profile import ColumnProfile, Numbers, Share
from cmbrl.inputs.reader import Reading

ABSENT, EMPTY, UNKNOWN = "absent", "empty", "unknown categories"
CODE, SCALE, RANGE, SHIFT = "code for missing", "unit or scale", "out of range", "shifted"
CHANCE = 1e-3
LEAST_FACTOR = np.log(1.7)
"""A smaller change of scale cannot be told from another population."""
SURE_FACTOR, UNHEARD_OF = np.log(4), 0.25
"""A change of unit is certain from this factor, or with this share of values out of range."""
LEAST_SHIFT = 0.3
FEWEST_EMPTY = 5
FAR = 0.99
"""Values this share of the training range beyond it are unlikely to be real."""


@dataclass(frozen=True)
class Fault:
    problem: str
    share: float
    """Of the rows."""
    extreme: bool
    """Whether it goes well beyond anything in the training domains."""
    evidence: str
    code: float | None = None
    examples: list[int] = field(default_factory=list)
    """The positions of some rows that show it."""

    @property
    def by_cell(self) -> bool:
        """Whether the broken cells can be told from the sound ones by their value."""
        return self.problem in (CODE, EMPTY, UNKNOWN)


def column_faults(profile: ColumnProfile, reading: Reading, rows: Array, x: Array) -> list[Fault]:
    """Check the rows at those positions of the reading. `x` holds their scaled values."""
    column = profile.field
    empty, unknown = reading.gaps(column, rows)
    found = [_empty(profile, empty), _unknown(profile, unknown, reading)]
    if profile.numbers is not None and column.kind == "number":
        values = reading.values[rows, column.columns[0]].astype(float)
        code = _code(profile.numbers, values, profile.rows)
        kept = values[~np.isnan(values) & (values != (code.code if code else np.nan))]
        share = len(kept) / len(values)
        odd = filter(None, (_scale(profile.numbers, kept, share), _range(profile, kept, share)))
        found += [code, max(odd, key=lambda fault: fault.extreme, default=None)]
    faults = [fault for fault in found if fault]
    return faults or [fault for fault in [_shift(profile, x)] if fault]


def _unlikely(count: int, rows: int, share: float, training_rows: int) -> bool:
    """Whether so many rows are more than chance explains, at that share."""
    return bool(special.bdtrc(count - 1, rows, max(share, 0.1 / training_rows)) < CHANCE)


def _excess(trait: Array, usual: Share, margin: float, training_rows: int) -> tuple[bool, bool]:
    """Whether a trait is commoner than in training, and than in any domain to be expected."""
    count, rows, share = int(trait.sum()), len(trait), trait.mean()
    common = share >= min(usual.usual + margin, 0.99) and _unlikely(
        count, rows, usual.usual, training_rows
    )
    bound = min(usual.worst + (usual.worst - usual.usual) / 2 + margin, 0.99)
    extreme = share >= bound and _unlikely(count, rows, usual.worst, training_rows)
    return bool(common), bool(extreme and usual.worst < 0.9)


def _beside(usual: Share) -> str:
    worst = f", and {usual.worst:.0%} in one domain" * (usual.worst > usual.usual + 0.05)
    return f"Training had {usual.usual:.0%}{worst}."


def _empty(profile: ColumnProfile, empty: Array) -> Fault | None:
    common, extreme = _excess(empty, profile.empty, 0.25, profile.rows)
    if not common or empty.sum() < FEWEST_EMPTY:
        return None
    evidence = f"It is empty in {empty.mean():.0%} of the rows. {_beside(profile.empty)}"
    return Fault(EMPTY, float(empty.mean()), extreme, evidence)


def _unknown(profile: ColumnProfile, unknown: Array, reading: Reading) -> Fault | None:
    if not unknown.any():
        return None
    common, extreme = _excess(unknown, profile.unknown, 0.05, profile.rows)
    extreme = extreme and unknown.mean() > 2 * profile.unknown.worst
    what = "categories that it does not know" if profile.numbers is None else "words, not numbers"
    evidence = (
        f"{unknown.mean():.0%} of the rows hold {what}, such as "
        f"{reading.unknown[profile.field.name].examples}. The model reads them as missing."
    )
    return Fault(UNKNOWN, float(unknown.mean()), extreme, evidence) if common else None


def _code(numbers: Numbers, values: Array, training_rows: int) -> Fault | None:
    """Find a value like -999 or 0 that stands apart, or is far commoner than it was."""
    known, found = values[~np.isnan(values)], []
    distinct, counts = np.unique(known, return_counts=True)
    for code in summaries.possible_codes(known):
        here, usual = values == code, numbers.codes.get(repr(code), Share())
        others = np.append(known[known != code], [numbers.low, numbers.high])
        gap = np.abs(others - code).min()
        apart = gap > (0.1 if numbers.graded else 0.99) * np.ptp(others)
        apart = apart and not numbers.low <= code <= numbers.high
        common, extreme = _excess(here, usual, 0.05, training_rows)
        beside = max(counts[np.abs(distinct - code).argsort()[1:3]], default=0)
        spike = common and numbers.graded and here.sum() >= max(FEWEST_EMPTY, 2 * beside)
        # Zeros that were common in training, or are all there is, are more likely real.
        doubtful = here.mean() > 0.95 or (usual.usual > 0.02 and code in (0, -1))
        if apart or (spike and (extreme or usual.usual <= 0.02)):
            evidence = (
                f"It is {code:g} in {here.sum():,} of {len(values):,} rows, which may be a code "
                f"for 'missing'. {_beside(usual)} The model reads it as a number."
            )
            sure = bool(apart or (extreme and not doubtful))
            found.append(Fault(CODE, float(here.mean()), sure, evidence, code))
    return max(found, key=lambda fault: fault.share, default=None)


def _scale(numbers: Numbers, values: Array, share: float) -> Fault | None:
    """Find a change of unit, which moves the values' size and their spread the same way."""
    size, spread = summaries.size_of(values), summaries.spread_of(values)
    if size is None or numbers.size is None:
        return None
    unheard_of = _beyond(values[values != 0], numbers, 0).mean() >= UNHEARD_OF
    if numbers.whole and not (values % 1).any() and not unheard_of:
        return None  # Whole numbers that training had too, such as those of one month.
    count, (deviation, furthest) = np.count_nonzero(values), numbers.size_noise
    moved = size - numbers.size.usual
    chance = 4 * deviation / count**0.5 + furthest / count
    odd_size = numbers.size.beyond(size) > chance and abs(moved) > LEAST_FACTOR
    if spread is None or numbers.spread is None:
        if not odd_size:
            return None
        factor = moved
    else:
        factor = spread - numbers.spread.usual
        along = factor * np.sign(moved)
        odd_spread = numbers.spread.beyond(spread) > 3 / count**0.5 and along > LEAST_FACTOR
        if not (odd_size and along > LEAST_FACTOR / 2) and not (
            odd_spread and abs(moved) > along / 2
        ):
            return None
    times = np.exp(abs(moved if abs(moved - factor) < LEAST_FACTOR else factor))
    evidence = (
        f"Its values are about {times:,.{int(times < 10)}f} times "
        f"{'larger' if moved > 0 else 'smaller'}"
        f" than in training: the median is {np.median(values):.4g}, and was "
        f"{numbers.quantiles[2]:.4g}. It may be in another unit."
    )
    # Real populations differ by small factors too, but mostly within the same range.
    least = min(abs(moved), abs(factor))
    sure = least > SURE_FACTOR or (least > LEAST_FACTOR and unheard_of)
    return Fault(SCALE, share, bool(sure), evidence)


def _beyond(values: Array, numbers: Numbers, margin: float = 0.25) -> Array:
    return summaries.outside(values, numbers.low, numbers.high, margin)


def _range(profile: ColumnProfile, values: Array, share: float) -> Fault | None:
    numbers = profile.numbers
    if numbers is None or not (beyond := _beyond(values, numbers)).any():
        return None
    far = _beyond(values, numbers, FAR)
    furthest = values[np.abs(values - (numbers.low + numbers.high) / 2).argmax()]
    evidence = (
        f"{beyond.mean() * share:.1%} of the rows lie well outside the training range, "
        f"{numbers.low:.4g} to {numbers.high:.4g}. The furthest value is {furthest:.4g}."
    )
    extreme = far.any() and _excess(far, numbers.outside, 0.01, profile.rows)[1]
    return Fault(RANGE, float(beyond.mean() * share), bool(extreme), evidence)


def _shift(profile: ColumnProfile, x: Array) -> Fault | None:
    means = x[:, profile.field.columns].clip(-summaries.CLIP, summaries.CLIP).mean(0).tolist()
    beyond = max(span.beyond(mean) for span, mean in zip(profile.means, means, strict=True))
    if beyond < LEAST_SHIFT + 4 / len(x) ** 0.5:
        return None
    evidence = "Its values differ from training by more than the training domains differ."
    return Fault(SHIFT, 1.0, False, evidence)
