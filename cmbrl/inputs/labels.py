"""Check a data set's domains and labels. Only the training domains decide anything."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array, Dataset
from cmbrl.inputs.names import Names
from cmbrl.inputs.outliers import clipped_note, find_outliers, label_limits, spelt
from cmbrl.inputs.periods import in_time_order
from cmbrl.inputs.target import Target, as_floats
from cmbrl.params.schema import DataParams
from cmbrl.utils import limits

ONLY_DOMAIN = "all"
PERIODS_LISTED = 24


def domain_names(dataset: Dataset) -> Array:
    """Give each row's domain as text."""
    if dataset.domain is None:
        return np.full(len(dataset.y), ONLY_DOMAIN, dtype=object)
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
    wanted = [find_domain(dataset, name) for name in params.test_domains]
    return list(dict.fromkeys(wanted or filter(None, [dataset.test_domain])))


def without_later_periods(dataset: Dataset, unseen: Sequence[str]) -> Dataset:
    """Skip the training periods that follow the first test period, and say what order was taken."""
    if dataset.domain is None:
        raise InputError("data.time_ordered needs domains, which say each row's period.")
    names = domain_names(dataset)
    order = in_time_order(names, dataset.periods)
    shown = order if len(order) <= PERIODS_LISTED else [*order[:3], "...", *order[-3:]]
    note = f"The periods were taken in the order {', '.join(shown)}."
    first = min((order.index(name) for name in unseen if name in order), default=len(order))
    if not first:
        raise InputError(f"No period comes before the test domain {order[0]!r}. {note}")
    later = np.isin(names, [name for name in order[first:] if name not in unseen])
    dataset = replace(dataset, notes=[*dataset.notes, note])
    return dataset.skipping(later, "of periods after a test domain")


def seen_rows(dataset: Dataset, unseen: Sequence[str] = ()) -> Array:
    """List the positions of the rows outside the test domains."""
    seen: Array = (~pd.Series(domain_names(dataset)).isin(unseen)).to_numpy().nonzero()[0]
    if not len(seen):
        outside = f" outside the test domain {listing(unseen)}" * bool(unseen)
        raise InputError(" ".join([f"There is no row to train on{outside}.", *dataset.notes[:3]]))
    return seen


def fit_target(dataset: Dataset, unseen: Sequence[str], params: DataParams) -> Target:
    """Fit the label's coding on the training domains, with the positive class if one is given."""
    target = Target.fit(dataset.y[seen_rows(dataset, unseen)], params.task)
    if params.positive is not None:
        return target.with_positive(params.positive)
    if dataset.positive is not None and target.classes == 2 and not target.positive_is_known:
        return target.with_positive(dataset.positive)
    return target


def fit_labels(
    dataset: Dataset, unseen: Sequence[str], params: DataParams
) -> tuple[Dataset, Target, Array | None]:
    """Fit the label's coding, without letting a few absurd numbers decide it.

    Returns the data set less the rows whose label is a code for "missing", the coding, and the
    two limits to which training should clip the labels, if any.
    """
    y, target = dataset.y[seen_rows(dataset, unseen)], fit_target(dataset, unseen, params)
    if target.classes is not None:
        return dataset, target, None
    found = find_outliers(as_floats(y))
    reason = f"with the label {spelt(found.codes)}, which looks like a code for 'missing'"
    dataset = dataset.skipping(np.isin(as_floats(dataset.y), found.codes), reason)
    y = as_floats(dataset.y[seen_rows(dataset, unseen)])
    if (bounds := label_limits(y)) is None:
        return dataset, Target.fit(y, "regression"), None
    note = f"{clipped_note(y, bounds)} The scores use them as they are."
    dataset = replace(dataset, notes=[*dataset.notes, note])
    return dataset, Target.fit(y.clip(*bounds), "regression"), bounds
