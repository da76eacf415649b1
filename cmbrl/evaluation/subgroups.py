"""Score the rows of each value of a column apart: subgroups, or batches."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from cmbrl.evaluation.drift import WATCHED, drift
from cmbrl.evaluation.scores import Scorer, with_intervals
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.subgroups import EMPTY
from cmbrl.storage.records import Json
from cmbrl.utils.privacy import MIN_PEOPLE, can_be_singled_out, count_people, too_small

RARE = "(rare values)"
LOCAL = "local_only"
"""Marks the parts of a column whose figures must stay in the output folder."""


def rows_by_value(values: pd.Series) -> dict[Hashable, Array]:
    """List the rows of each value, sorted or in the order of their categories."""
    found = pd.Categorical(values).remove_unused_categories()
    order = np.argsort(found.codes, kind="stable")
    missing, *parts = np.split(order, found.codes[order].searchsorted(range(len(found.categories))))
    named = dict(zip(found.categories, parts, strict=True))
    return named | ({EMPTY: missing} if len(missing) else {})


def with_rare(name: str) -> str:
    return f"{name} + {RARE}"


def shareable_rows(values: pd.Series, person: Array) -> dict[str, Array]:
    """Pool the values of under `MIN_PEOPLE` people, whose scores would give a person away.

    If even the pool is that small, it joins the smallest other value, in that value's place.

    >>> list(shareable_rows(pd.Series(list("FFFFFMMMMMMX")), person=np.arange(12)))
    ['F + (rare values)', 'M']
    """
    parts = {str(value): rows for value, rows in rows_by_value(values).items()}
    if not (small := too_small(parts, person)):
        return parts
    pooled, host = np.sort(np.concatenate([parts[name] for name in small])), small[-1]
    if count_people(person[parts[host]]) < MIN_PEOPLE:
        return {name: rows for name, rows in parts.items() if name not in small} | {RARE: pooled}
    return dict(
        (with_rare(name), pooled) if name == host else (name, rows)
        for name, rows in parts.items()
        if name == host or name not in small
    )


def subgroup_scores(
    scorer: Scorer,
    output: Array,
    regions: Array | None,
    parts: dict[str, Array],
    level: float,
    goal: Json | None = None,
) -> Json:
    """Give each part its scores and its `drift`, which allows for their number (Bonferroni).

    A column whose values mostly hold one class each sorts the rows by their label. No model is
    calibrated on rows that were chosen so, and such a part has no drift.
    """
    pure = {name for name, rows in parts.items() if not np.ptp(scorer.y[rows])}
    by_label = np.ptp(scorer.y) and 2 * sum(len(parts[name]) for name in pure) > len(scorer.y)
    found, tests = {}, len(parts) * (len(WATCHED) + len(goal or {}))
    for name, rows in parts.items():
        estimates, group = scorer.estimates(output, rows, regions), scorer.group[rows]
        off = drift(with_intervals(estimates, group, 0.05 / tests), level, goal)
        off = [] if by_label and name in pure else off
        found[name] = with_intervals(estimates, group) | {"drift": off}
    return found


def local_columns(columns: Mapping[str, dict[str, Array]], scorer: Scorer) -> list[str]:
    """Name the columns that might give a person away, beside the domains or an earlier column."""
    domains = scorer.shareable_domains()
    shared, local = [domains] * (len(domains) > 1), []
    for name, parts in columns.items():
        # Pairs are tried too, since a third column may spread one person over many cells.
        others = [[own] for own in shared] + [shared] * (len(shared) > 1)
        if any(can_be_singled_out([*own, parts], scorer.group) for own in others):
            local.append(name)
        else:
            shared.append(parts)
    return local


def scores_by(
    scorer: Scorer,
    output: Array,
    regions: Array | None,
    columns: Mapping[str, pd.Series],
    level: float,
    goals: Mapping[str, Json] | None = None,
) -> Json:
    """Score the parts of each column, which has a value for each of the scorer's rows."""
    parts = {name: shareable_rows(values, scorer.group) for name, values in columns.items()}
    found = {
        name: subgroup_scores(scorer, output, regions, own, level, (goals or {}).get(name))
        for name, own in parts.items()
    }
    for name in local_columns(parts, scorer):
        found[name] = {value: own | {LOCAL: True} for value, own in found[name].items()}
    return found


def without_local(by: Json) -> Json:
    return {
        name: parts for name, parts in by.items() if not any(LOCAL in p for p in parts.values())
    }
