"""What the removal of a nuisance did, in each group of label and nuisance."""

from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from cmbrl.evaluation.intervals import Estimate
from cmbrl.evaluation.scores import with_intervals
from cmbrl.evaluation.subgroups import nuisance_groups
from cmbrl.inputs.dataset import Array
from cmbrl.learners.base import base_rate
from cmbrl.model.trained import Model
from cmbrl.shortcuts.reliance import TOLERANCE
from cmbrl.storage.records import Json
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.outputs import as_array, expected
from cmbrl.utils.rows import Rows


class Compared(NamedTuple):
    """The same rows twice. Their x holds the outputs of a model that had not seen them."""

    before: Rows
    after: Rows


def nuisance_summary(
    nuisance: Nuisance, model: Model, training: Rows, splits: dict[str, Compared]
) -> Json:
    """Score each split's groups: by accuracy, or for numbers by the mean absolute error.

    "after" is the model. "before" is a quick reference that may lean on the nuisance, and is not
    what the same run would give without it.

    Unless the model has a threshold, each class's probability is first divided by its share in
    training. Otherwise a rare class's groups would be the worst, whatever the nuisance.
    """
    shares, labels = base_rate(training), model.preprocessing.target.labels
    threshold = model.threshold
    if threshold is None and training.classes == 2:
        threshold = float(shares[1].exp())

    def scored(rows: Rows) -> Array:
        if labels is None:
            return as_array((rows.x[:, 0] - rows.y).abs()) * model.preprocessing.target.std
        if threshold is None:
            return as_array((rows.x - shares).argmax(1) == rows.y).astype(float)
        return as_array((expected(rows.x)[:, 1] >= threshold) == rows.y).astype(float)

    def of_split(pair: Compared) -> Json | None:
        rows, values = pair.after, {"before": scored(pair.before), "after": scored(pair.after)}
        groups = [
            {"label": label, "value": value, **_scores(values, rows, among)}
            for (label, value), among in nuisance_groups(nuisance, training, rows, labels).items()
        ]
        if not groups:
            return None
        worst_of = min if labels else max
        worst = {when: worst_of(group[when] for group in groups) for when in values}
        average = _scores(values, rows, np.arange(len(rows)))
        return {"groups": groups, "worst": worst, "average": average}

    reliance = model.predictor.reliance[nuisance.name]
    return {
        "metric": "accuracy" if labels else "mae",
        "threshold": threshold,
        "is_number": nuisance.levels is None,
        "probe": nuisance.probe and asdict(nuisance.probe),
        "reliance": asdict(reliance) | {"tolerance": TOLERANCE, "is_left": reliance.is_left},
        **{split: of_split(pair) if len(pair.after) else None for split, pair in splits.items()},
    }


def _scores(values: dict[str, Array], rows: Rows, among: Array) -> Json:
    weight = None if rows.weight is None else as_array(rows.weight)[among]
    means: dict[str, Estimate | None] = {
        when: Estimate.mean(own[among], "share" if rows.classes else "positive", weight=weight)
        for when, own in values.items()
    }
    return with_intervals(means, as_array(rows.group)[among])


def worst_group(summaries: Json, split: str) -> Json:
    """Give the worst group of all the nuisances, as a metric that a sweep can select by."""
    found = [
        (own["metric"], own[split]["worst"]["after"]) for own in summaries.values() if own[split]
    ]
    if not found:
        return {}
    metric, value = (min if found[0][0] == "accuracy" else max)(found)
    return {f"worst_group_{metric}": value}
