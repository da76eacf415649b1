"""Scores by subgroup or batch: how rows are split, what counts as drift, and what may be shared."""

import re
from collections.abc import Hashable, Mapping
from contextlib import suppress

import numpy as np
import pandas as pd

from cmbrl.errors import InputError
from cmbrl.evaluation.intervals import ALPHA
from cmbrl.evaluation.scores import Parts, Predictions
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.periods import as_days, category_order, in_time_order, month_of
from cmbrl.inputs.roles import MISSING_SUBGROUP, subgroups_of
from cmbrl.io.numbers import TableMarks
from cmbrl.model.trained import Model
from cmbrl.storage.records import Json
from cmbrl.utils import limits
from cmbrl.utils.privacy import MIN_PEOPLE, can_be_singled_out, count_people, too_small

RARE = "(rare values)"
LOCAL = "local_only"
"""The key that marks scores which must stay in the output folder."""
MONITORED = ("mean_error", "calibration_slope", "coverage")
TOLERANCE = 0.05
"""A rate that is within five points of its aim has not drifted."""
SLOPE_RANGE = (0.8, 1.25)
TIME_WORDS = re.compile(
    r"(?<![a-z])(?:(?:year|quarter|month|week|day|hour|date|time|period|batch|wave|round|visit)"
    r"(?:e?s)?|yr|qtr|wk)(?![a-z])|(?<![a-z])[qw][0-9]|[0-9]q[0-9]|(?<![0-9])(?:19|20)[0-9]{2}$",
    re.IGNORECASE,
)


def as_categories(table: pd.DataFrame, model: Model) -> pd.DataFrame:
    """Turn the columns of `--by` into categoricals: ordered for batches, unordered for subgroups.

    A column holds batches if it has dates, or names of periods whose order is certain. Names
    count only in a column that training did not know as an input or as unordered domains.
    """
    data, spelling = model.params.data, TableMarks(table)
    known = {field.name for field in model.preprocessing.reader.fields}
    if not data.time_ordered:
        known.add(data.domain or "")

    def categorical(name: str) -> pd.Categorical:
        order = category_order(table[name])
        texts = table[name].astype("str")
        texts = texts.mask(table[name].isna() | (texts == ""))
        if as_days(texts) is not None:
            return subgroups_of(texts, spelling).as_ordered()
        names = texts.dropna().drop_duplicates()
        may_be_periods = name not in known and len(names) <= limits.DOMAINS
        if may_be_periods and (name == data.domain or _are_periods(name, names)):
            with suppress(InputError):  # Their order is unclear.
                return pd.Categorical(texts, in_time_order(names, order), ordered=True)
        values = table[name] if order else texts
        return subgroups_of(values, spelling, name in data.categorical).as_unordered()

    return pd.DataFrame({name: categorical(name) for name in table})


def _are_periods(column: str, names: pd.Series) -> bool:
    """Say whether values name periods, as `week 12` and `Sep` do, unlike `ward 12` or `65+`."""
    if len(names) < 3 or names.str.contains(r"[<>+]|^-?[0-9]{0,3}[.,][0-9]+$").any():
        return False
    return bool(TIME_WORDS.search(column)) or all(
        TIME_WORDS.search(name) or any(map(month_of, re.findall(r"[^\W\d_]+", name)))
        for name in names
    )


def rows_by_value(values: pd.Series) -> dict[Hashable, Array]:
    """List the rows of each value, in sorted or categorical order, and then the missing ones."""
    categorical = pd.Categorical(values).remove_unused_categories()
    names = [*categorical.categories, MISSING_SUBGROUP]
    codes = pd.Series(categorical.codes).astype(int) % len(names)  # A missing value has -1.
    return {names[code]: rows for code, rows in sorted(codes.groupby(codes).indices.items())}


def with_rare(name: str) -> str:
    return f"{name} + {RARE}"


def shareable_rows(values: pd.Series, person: Array) -> Parts:
    """List the rows of each value, and pool the values of under `MIN_PEOPLE` people.

    If even the pool is that small, it joins the smallest other value.

    >>> list(shareable_rows(pd.Series(list("FFFFFMMMMMMX")), person=np.arange(12)))
    ['F + (rare values)', 'M']
    """
    parts = {str(value): rows for value, rows in rows_by_value(values).items()}
    if not (small := too_small(parts, person)):
        return parts
    pooled = np.sort(np.concatenate([parts[name] for name in small]))
    found = {}
    for name, rows in parts.items():
        if name not in small:
            found[name] = rows
        elif count_people(person[rows]) >= MIN_PEOPLE:
            found[with_rare(name)] = pooled
    return found if with_rare(small[-1]) in found else found | {RARE: pooled}


def drift(scores: Json, level: float, goal: Json | None = None) -> list[str]:
    """List the metrics that miss their aim, both significantly and by enough to matter.

    These are the `MONITORED` ones, and the sensitivity or specificity of the `goal`. `level` is
    that of the prediction intervals or sets.
    """
    rate = scores.get("prevalence")
    bias = scores.get("rmse", 0) / 3 if rate is None else min(TOLERANCE, rate / 3, (1 - rate) / 3)
    aims = {  # Each with the range that is tolerated.
        "mean_error": (0, -bias, bias),
        "calibration_slope": (1, *SLOPE_RANGE),
        "coverage": (level, level - TOLERANCE, 1),
    }
    if goal:
        aims[goal["name"]] = (goal["value"], goal["value"] - TOLERANCE, 1)
    if rate is not None:
        # With few events the mean error's interval is too narrow, so the rate's must agree.
        low, high = scores["intervals"]["prevalence"] or (0, 1)
        if low <= rate + scores["mean_error"] <= high:
            del aims["mean_error"]
    found = []
    for name, (aim, least, most) in aims.items():
        ends = scores["intervals"].get(name)
        if ends and not ends[0] <= aim <= ends[1] and not least <= scores[name] <= most:
            found.append(name)
    return found


def subgroup_scores(
    whole: Predictions, parts: Parts, level: float, goal: Json | None = None
) -> Json:
    """Give each part its scores and its `drift`, with Bonferroni's correction over the parts.

    If most rows are in parts of a single class, the column sorts the rows by their label. No model
    is calibrated on rows that were chosen by their label, so those parts are given no drift.
    """
    one_class = {name for name, rows in parts.items() if not np.ptp(whole.y[rows])}
    by_label = np.ptp(whole.y) and sum(len(parts[name]) for name in one_class) > len(whole.y) / 2
    tests = len(parts) * (len(MONITORED) + bool(goal))
    found = {}
    for name, rows in parts.items():
        part, is_exempt = whole.take(rows), by_label and name in one_class
        drifted = [] if is_exempt else drift(part.scores(ALPHA / tests), level, goal)
        found[name] = part.scores() | {"drift": drifted}
    return found


def scores_by(
    whole: Predictions,
    columns: Mapping[str, pd.Series],
    level: float,
    goals: Mapping[str, Json | None],
    shared: list[Parts],
) -> Json:
    """Score the parts of each column, which has a value for each of the predicted rows.

    A column is marked as `LOCAL` if subtracting other shared scores from its own could leave a few
    people. Those are the scores of the partitions in `shared`, and of the earlier columns.
    """
    partitions = {name: shareable_rows(values, whole.group) for name, values in columns.items()}
    found = {
        n: subgroup_scores(whole, parts, level, goals.get(n)) for n, parts in partitions.items()
    }
    for name in local_partitions(partitions, shared, whole.group):
        found[name] = {value: scores | {LOCAL: True} for value, scores in found[name].items()}
    return found


def local_partitions(
    partitions: Mapping[str, Parts], shared: list[Parts], person: Array
) -> list[str]:
    """Name the partitions whose scores, with the `shared` and earlier ones, expose a few people."""
    local = []
    for name, parts in partitions.items():
        # Pairs are tried too, since a third column may spread one person over many parts.
        others = [[own] for own in shared]
        if len(shared) > 1:
            others.append(shared)
        if any(can_be_singled_out([*own, parts], person) for own in others):
            local.append(name)
        else:
            shared = [*shared, parts]
    return local


def too_few_people(scores: Json | None) -> bool:
    """Say whether a set of scores is of so few people that it must not leave the output folder."""
    return scores is not None and bool(scores["groups"] < MIN_PEOPLE)
