"""Split a data set's rows into training, validation and test rows, by domain and by person."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array, Dataset, group_numbers
from cmbrl.inputs.periods import MAX_PERIODS, in_time_order
from cmbrl.io.cells import Names
from cmbrl.params.schema import DataParams
from cmbrl.utils import limits
from cmbrl.utils.folds import in_latest_period
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import numpy_generator

MAX_VALIDATION_ROWS = 5_000


def domain_names(dataset: Dataset) -> Array:
    """Give each row's domain as text. Without domains, all rows are in one named `all`."""
    if dataset.domain is None:
        return np.full(len(dataset.y), "all", dtype=object)
    codes, distinct = pd.factorize(dataset.domain)
    if (codes < 0).any():
        raise InputError(f"Row {codes.argmin()} has no domain. Give it one, or leave it out.")
    cure = "A domain is a site or source with many rows. Is this an identifier?"
    limits.refuse_above(limits.DOMAINS, len(distinct), "domains", cure)
    return np.array([str(name) for name in distinct], dtype=object)[codes]


def find_domain(dataset: Dataset, wanted: str) -> str:
    """Find the domain that the user wants left out, as the data set spells it."""
    if dataset.domain is None:
        raise InputError("A test domain needs domains. Name their column with --domain.")
    found = Names("domain", sorted({*domain_names(dataset), *dataset.emptied})).find(wanted)
    if found in dataset.emptied:
        raise InputError(
            f"The test domain {found!r} has only rows {dataset.emptied[found]}, so it cannot be "
            "scored. Train without --test-domain, and give its rows to `cmbrl predict`."
        )
    return found


def unseen_domains(dataset: Dataset, params: DataParams) -> list[str]:
    """List the test domains: the user's, or else a benchmark's own."""
    if dataset.test_domain and not params.test_domains:
        return [dataset.test_domain]
    return list(dict.fromkeys(find_domain(dataset, name) for name in params.test_domains))


def without_later_periods(dataset: Dataset, unseen: Sequence[str]) -> Dataset:
    """Skip the training periods that follow the first test period, and say what order was taken."""
    if dataset.domain is None:
        raise InputError("data.time_ordered needs domains, which say each row's period.")
    names = domain_names(dataset)
    order = in_time_order(names, dataset.periods)
    shown = order if len(order) <= MAX_PERIODS else [*order[:3], "...", *order[-3:]]
    note = f"The periods were taken in the order {', '.join(shown)}."
    first = min((order.index(name) for name in unseen if name in order), default=len(order))
    if not first:
        raise InputError(f"No period comes before the test domain {order[0]!r}. {note}")
    later = np.isin(names, [name for name in order[first:] if name not in unseen])
    return dataset.noting(note).skipping(later, "of periods after a test domain")


def seen_rows(dataset: Dataset, unseen: Sequence[str] = ()) -> Array:
    """List the positions of the rows outside the test domains."""
    seen: Array = (~pd.Series(domain_names(dataset)).isin(unseen)).to_numpy().nonzero()[0]
    if not len(seen):
        outside = f" outside the test domain {listing(unseen)}" if unseen else ""
        raise InputError(" ".join([f"There is no row to train on{outside}.", *dataset.notes[:3]]))
    return seen


def validation_rows(seen: Rows, share: float, seed: int) -> Array:
    """Mark the validation rows.

    If the domains are periods, they are at most half of the latest one, so that the models that
    score them have seen no later period.
    """
    groups = seen.group.numpy()
    strata = (seen.u if seen.classes is None else seen.u * seen.classes + seen.y).numpy()
    if not seen.hints.time_ordered:
        return validation_mask(groups, strata, share, seed)
    held = in_latest_period(seen.u).numpy()
    held[held] = validation_mask(groups[held], strata[held], min(share / held.mean(), 0.5), seed)
    return held


def validation_mask(groups: Array, strata: Array, share: float, seed: int) -> Array:
    """Choose whole groups, in the same share from each stratum. Rounding favours training."""
    share = min(share, MAX_VALIDATION_ROWS / len(groups))
    first_rows = np.unique(groups, return_index=True)[1]
    shuffled = numpy_generator(seed, "validation").permutation(first_rows)
    rank = pd.Series(shuffled).groupby(strata[shuffled]).cumcount().to_numpy()
    chosen = np.floor((rank + 1) * share + 1e-9) > np.floor(rank * share + 1e-9)
    return np.isin(groups, groups[shuffled[chosen]])


@dataclass(frozen=True)
class Unseen:
    """The rows of the test domains, by what training has seen of them."""

    scored: Array
    """The positions of those that give the headline score."""
    returning: Array
    """Among periods, those of people who are in training. They get a score of their own."""
    set_aside: dict[str, int]
    """The counts of `copies` and `returning` rows that are not scored, and of their `people`."""
    has_returning: bool
    """Whether the `scored` include returning people, since the periods have too few others."""


def unseen_rows(dataset: Dataset, seen: Array, copies: Array, in_time: bool) -> Unseen:
    """Set aside the rows of the test domains that training has, or whose people it has."""
    rows = np.setdiff1d(np.arange(len(dataset.y)), seen)
    person = group_numbers(dataset.group, len(dataset.y))
    domain = domain_names(dataset)[rows]
    returns = np.isin(person[rows], person[seen])
    is_copy = (copies[rows] >= 0) & ~returns
    new_people = pd.Series(person[rows]).where(~returns & ~is_copy).groupby(domain).nunique()
    has_returning = bool(in_time and returns.any() and new_people.min() < MIN_PEOPLE)
    returns &= not has_returning
    scored = ~returns & ~is_copy
    if empty := min(set(domain) - set(domain[scored]), default=None):
        if not returns[domain == empty].any():
            raise InputError(
                f"Every row of the test domain {empty!r} is a copy of a training row, so its score "
                "would say nothing about new rows. Remove the copies, or test on another domain."
            )
        raise InputError(
            f"Every group of the test domain {empty!r} is in the training domains too, so its "
            "score would say nothing about new people. Keep each group in one domain. If each "
            "domain numbers its own people, put the domain's name before the number. If the "
            "domains are periods, add --time-ordered."
        )
    counts = {
        "copies": int(is_copy.sum()),
        "returning": int(returns.sum()),
        "people": len(np.unique(person[rows][returns])),
    }
    return Unseen(rows[scored], rows[returns & in_time], counts, has_returning)
