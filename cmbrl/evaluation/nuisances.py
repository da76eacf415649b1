"""What the removal of a nuisance did, in each group of label and nuisance."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch

from cmbrl.evaluation.scores import Estimates, Predictions, with_intervals
from cmbrl.inputs.dataset import Array
from cmbrl.learners.base import base_rate
from cmbrl.model.trained import Model
from cmbrl.shortcuts.reliance import TOLERANCE
from cmbrl.storage.records import Json
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.privacy import too_small
from cmbrl.utils.rows import Rows


class Compared(NamedTuple):
    """The same rows twice. Their x holds the outputs of a model that had not seen them."""

    before: Rows
    after: Rows


def nuisance_groups(
    nuisance: Nuisance, training: Rows, rows: Rows, labels: Sequence[object] | None
) -> dict[tuple[str, str], Array]:
    """List the rows of each group of label and nuisance that has enough people to be shown.

    A number is split at its median in training. Rows whose nuisance is unknown are in no group.
    """
    level, levels = nuisance.grouped(training.origin)
    level = level[rows.origin]
    names = [str(label) for label in labels or ["low", "high"]]
    y = rows.y if labels else (rows.y > training.y.median()).long()
    codes = (y * len(levels) + level).where((level >= 0) & (y < len(names)), -1).numpy()
    parts = {int(code): np.flatnonzero(codes == code) for code in np.unique(codes)}
    withheld = {-1, *too_small(parts, rows.group.numpy())}
    return {
        (names[code // len(levels)], levels[code % len(levels)]): positions
        for code, positions in parts.items()
        if code not in withheld
    }


def nuisance_summary(
    nuisance: Nuisance, model: Model, training: Rows, splits: dict[str, Compared]
) -> Json:
    """Score each split's groups: by accuracy, or for numbers by the mean absolute error.

    "after" is the model. "before" is a quick reference that may lean on the nuisance, and is not
    what the same run would give without it.

    Unless the model has a threshold, each class's probability is first divided by its share in
    training. Otherwise a rare class's groups would be the worst, whatever the nuisance.
    """
    target, shares, threshold = model.preprocessing.target, base_rate(training), model.threshold
    labels = target.labels
    if threshold is None and training.classes == 2:
        threshold = float(shares[1].exp())
    offset = shares if labels and threshold is None else 0

    def scores(pair: Compared, among: Array) -> Json:
        means: Estimates = {}
        for when, rows in zip(pair._fields, pair, strict=True):
            rows = rows.take(torch.from_numpy(among))
            own = Predictions.of(rows, rows.x - offset, target, threshold)
            if labels:
                means[when] = own.mean(own.answers() == own.y, "share")
            else:
                means[when] = own.mean(np.abs(own.output[:, 0] - own.y) * own.unit, "positive")
        return with_intervals(means, own.group)

    def of_split(pair: Compared) -> Json | None:
        parts = nuisance_groups(nuisance, training, pair.after, labels) if len(pair.after) else {}
        groups = [{"label": y, "value": v, **scores(pair, rows)} for (y, v), rows in parts.items()]
        if not groups:
            return None
        worst = {when: (min if labels else max)(g[when] for g in groups) for when in pair._fields}
        average = scores(pair, np.arange(len(pair.after)))
        return {"groups": groups, "worst": worst, "average": average}

    reliance = model.predictor.reliance[nuisance.name]
    return {
        "metric": "accuracy" if labels else "mae",
        "threshold": threshold,
        "is_number": nuisance.levels is None,
        "probe": nuisance.probe and asdict(nuisance.probe),
        "reliance": asdict(reliance) | {"tolerance": TOLERANCE, "is_left": reliance.is_left},
        **{split: of_split(pair) for split, pair in splits.items()},
    }


def worst_group(summaries: Json, split: str) -> Json:
    """Give the worst group of all the nuisances, as a metric that a sweep can select by."""
    found = [(s["metric"], s[split]["worst"]["after"]) for s in summaries.values() if s[split]]
    if not found:
        return {}
    metric, value = (min if found[0][0] == "accuracy" else max)(found)
    return {f"worst_group_{metric}": value}
