"""What the removal of a nuisance did, in each group of label and nuisance."""

from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch

from cmbrl.evaluation.intervals import Estimate
from cmbrl.inputs.dataset import Array
from cmbrl.learners.protocol import base_rate
from cmbrl.model.trained import Model
from cmbrl.shortcuts.reliance import TOLERANCE
from cmbrl.storage.records import Json
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.outputs import as_array, expected
from cmbrl.utils.privacy import too_small
from cmbrl.utils.rows import Rows

WHEN = ("before", "after")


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

    Unless the model has a threshold, a row gets the class that is most likely beside its share in
    training. Otherwise a rare class's groups would be the worst, whatever the nuisance.
    """
    shares, labels = base_rate(training), model.preprocessing.target.labels
    level, levels = nuisance.grouped(training.origin)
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
        rows, values = pair.after, dict(zip(WHEN, map(scored, pair), strict=True))
        y = rows.y if labels else (rows.y > training.y.median()).long()
        names, own = list(map(str, labels or ["low", "high"])), level[rows.origin]
        cell = as_array(torch.where((own >= 0) & (y < len(names)), y * len(levels) + own, -1))
        parts = {int(key): np.flatnonzero(cell == key) for key in np.unique(cell)}
        withheld = {-1, *too_small(parts, as_array(rows.group))}
        groups = [
            {"label": names[key // len(levels)], "value": levels[key % len(levels)]}
            | _scores(values, rows, among)
            for key, among in parts.items()
            if key not in withheld
        ]
        if not groups:
            return None
        worst = {when: (min if labels else max)(g[when] for g in groups) for when in WHEN}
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
    group = np.unique(as_array(rows.group)[among], return_inverse=True)[1]
    weight = None if rows.weight is None else as_array(rows.weight)[among]
    found = {
        when: Estimate.mean(own[among], "share" if rows.classes else "positive", weight=weight)
        for when, own in values.items()
    }
    intervals = {when: estimate.interval(group) for when, estimate in found.items()}
    means = {when: estimate.value for when, estimate in found.items()}
    return means | {"rows": len(group), "intervals": intervals}


def worst_group(summaries: Json, split: str) -> Json:
    """Give the worst group of all the nuisances, as a metric that a sweep can select by."""
    found = [
        (own["metric"], own[split]["worst"]["after"]) for own in summaries.values() if own[split]
    ]
    if not found:
        return {}
    metric, value = (min if found[0][0] == "accuracy" else max)(found)
    return {f"worst_group_{metric}": value}
