"""Score the rows of each value of a column apart: subgroups, or batches."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from cmbrl.evaluation.drift import WATCHED, drift
from cmbrl.evaluation.scores import Scorer, with_intervals
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.subgroups import EMPTY
from cmbrl.storage.records import Json
from cmbrl.utils.privacy import MIN_PEOPLE

RARE = "(rare values)"


def rows_by_value(values: pd.Series) -> dict[Hashable, Array]:
    """List the rows of each value, sorted or in the order of their categories."""
    found = pd.Categorical(values).remove_unused_categories()
    order = np.argsort(found.codes, kind="stable")
    missing, *parts = np.split(order, found.codes[order].searchsorted(range(len(found.categories))))
    named = dict(zip(found.categories, parts, strict=True))
    return named | ({EMPTY: missing} if len(missing) else {})


def shareable_rows(values: pd.Series, person: Array) -> dict[str, Array]:
    """Pool the values of under `MIN_PEOPLE` people, whose scores would give a person away."""
    parts = {str(value): rows for value, rows in rows_by_value(values).items()}
    rare = [name for name, rows in parts.items() if len(np.unique(person[rows])) < MIN_PEOPLE]
    pooled = np.concatenate([np.empty(0, dtype=int), *map(parts.pop, rare)])
    return parts | ({RARE: pooled} if len(np.unique(person[pooled])) >= MIN_PEOPLE else {})


def subgroup_scores(
    scorer: Scorer, output: Array, regions: Array | None, parts: dict[str, Array], level: float
) -> Json:
    """Give each part its scores and its `drift`, which allows for their number (Bonferroni)."""
    found = {}
    for name, rows in parts.items():
        estimates, group = scorer.estimates(output, rows, regions), scorer.group[rows]
        watched = with_intervals(estimates, group, 0.05 / (len(parts) * len(WATCHED)))
        found[name] = with_intervals(estimates, group) | {"drift": drift(watched, level)}
    return found
