"""Forecast the score in a new domain, from the training domains when each was left out.

The domains' scores are pooled as the studies of a random-effects meta-analysis are. The interval
is a prediction interval: it is for the score of one new domain of typical size, not for the mean.
"""

from collections import defaultdict

import numpy as np
from scipy import special

from cmbrl.evaluation.intervals import ALPHA, NO_VARIANCE, Estimate, Range, bounded, unbounded
from cmbrl.evaluation.scores import Predictions, domains_of, with_intervals
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.target import Target
from cmbrl.storage.records import Json
from cmbrl.utils.privacy import MIN_PEOPLE, count_people
from cmbrl.utils.rows import Rows

METRICS = ("accuracy", "auroc", "brier", "rmse", "r2", "mae", "mean_error", "calibration_slope")
AT_THRESHOLD = ("sensitivity", "specificity")
MIN_ROWS = 10


def next_domain(
    held_out: Rows, by_domain: bool, target: Target, threshold: float | None = None
) -> Json | None:
    """Forecast from training rows whose x holds their out-of-fold outputs. None with one domain.

    If no domain was really left out there is no interval, since it would promise too much.
    Domains of under `MIN_PEOPLE` people are not listed, and count only if together they have more.
    """
    predictions = Predictions.of(held_out, held_out.x, target, threshold)
    domains = {name: rows for name, rows in domains_of(held_out).items() if len(rows) >= MIN_ROWS}
    people = {name: predictions.group[rows] for name, rows in domains.items()}
    small = {name: own for name, own in people.items() if count_people(own) < MIN_PEOPLE}
    if small and count_people(np.concatenate([*small.values()])) < MIN_PEOPLE:
        domains = {name: rows for name, rows in domains.items() if name not in small}
    if len(domains) < 2:
        return None
    metrics = METRICS if threshold is None else METRICS + AT_THRESHOLD
    per_domain, studies = {}, defaultdict(list)
    for domain, rows in domains.items():
        found, group = predictions.take(rows).estimates, people[domain]
        own = {name: found[name] for name in metrics if name in found}
        if domain not in small:
            per_domain[domain] = with_intervals(own, group)
        for name, estimate in own.items():
            if estimate is not None:
                studies[name, estimate.range].append(_as_study(estimate, group))
    pooled = {
        name: predict(own, kind)
        for (name, kind), own in studies.items()
        if len(own) > 1 and by_domain
    }
    return {
        "left_out": by_domain,
        "domains": len(domains),
        "time_ordered": held_out.hints.time_ordered,
        **{name: value for name, (value, _) in pooled.items()},
        "intervals": {name: interval for name, (_, interval) in pooled.items()},
        "per_domain": per_domain,
    }


def _as_study(estimate: Estimate, group: Array) -> tuple[float, float]:
    """Give a value and its variance. A proportion of 0 or 1 gets Haldane's correction."""
    variance = estimate.variance(group)
    if estimate.range != "share" or variance.value >= NO_VARIANCE:
        return estimate.value, variance.value
    value = (estimate.value + variance.floor / 2) / (1 + variance.floor)
    return value, value * (1 - value) * variance.floor


def predict(studies: list[tuple[float, float]], kind: Range) -> tuple[float, list[float]]:
    """Return the typical score, and the 95% prediction interval for that of a new domain."""
    centres, within = np.array([unbounded(*study, kind) for study in studies]).T
    typical = max(float(np.median(within)), 1e-9)
    within = within.clip(typical / 100)  # No one domain may get all the weight.
    between = max(float(centres.var(ddof=1)) - typical, 0)
    weights = 1 / (within + between)
    mean = float(np.average(centres, weights=weights))
    t = special.stdtrit(len(studies) - 1, 1 - ALPHA / 2)
    margin = t * (between + typical + 1 / weights.sum()) ** 0.5
    return bounded(mean, 0, kind)[0], bounded(mean, margin, kind)
