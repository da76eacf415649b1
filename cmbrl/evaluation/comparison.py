"""Compare scores between methods and domains, and forecast those of the next domain."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from cmbrl.evaluation.intervals import (
    ALPHA,
    NO_VARIANCE,
    Estimate,
    Range,
    Variance,
    add_variances,
    bounded,
    interval_of,
    unbounded,
)
from cmbrl.evaluation.scores import Predictions, domains_of, with_intervals
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.target import Target
from cmbrl.storage.records import Json
from cmbrl.utils.privacy import MIN_PEOPLE, count_people
from cmbrl.utils.rows import Rows

Runs = Mapping[str, Mapping[int, Predictions]]
"""One method's predictions for the domain that it left out, by domain and seed."""
Results = Mapping[str, Runs]
METRICS = ("accuracy", "auroc", "brier", "rmse", "r2", "mae", "mean_error", "calibration_slope")
AT_THRESHOLD = ("sensitivity", "specificity")
MIN_ROWS = 10


class _Pooled(NamedTuple):
    """A metric that is averaged over seeds or domains."""

    value: float
    variance: Variance
    range: Range

    def scores(self, metric: str, alpha: float = ALPHA) -> Json:
        return {metric: self.value, "intervals": {metric: interval_of(*self, alpha)}}


def compare(results: Results, metric: str, higher_is_better: bool, best: str | None) -> Json:
    """List the methods' scores with intervals, and the difference of the `best` from each other.

    Averages are over the domains in which every method has a score. Each difference has two
    intervals, with Bonferroni's correction: `here` treats the domains as fixed, and `anywhere` as a
    random sample of domains.
    """
    scores = {method: _by_domain(results[method], None, metric) for method in sorted(results)}
    shared = sorted(set.intersection(*map(set, scores.values())))
    sign = -1 if higher_is_better else 1
    order = sorted(scores, key=lambda name: sign * sum(scores[name][d].value for d in shared))
    found: Json = {"domains": shared, "best": best, "scores": {}, "differences": {}}
    for method in order:
        own = scores[method]
        each = {domain: pooled.scores(metric) for domain, pooled in own.items()}
        average = _average([own[domain] for domain in shared]).scores(metric) if shared else None
        found["scores"][method] = {"per_domain": each, "average": average}
        if best is None or method == best:
            continue
        own = _by_domain(results[best], results[method], metric)
        alpha = ALPHA / (len(order) - 1)
        if parts := [own[domain] for domain in shared if domain in own]:
            values, here = [part.value for part in parts], _average(parts)
            between = _variance_of_mean(values)
            between = between._replace(value=max(between.value, here.variance.value))
            found["differences"][method] = {
                "here": here.scores(metric, alpha),
                "anywhere": _Pooled(here.value, between, "any").scores(metric, alpha),
                "wins": sum(sign * value < 0 for value in values),
            }
    return found


def _by_domain(own: Runs, other: Runs | None, metric: str) -> dict[str, _Pooled]:
    """Average a method's metric, or its difference from the `other`, over each domain's seeds.

    The seeds are scored on the same rows, so more of them do not lower the rows' variance.
    """
    pooled = {}
    for domain, runs in own.items():
        seeds = []
        for seed, run in runs.items():
            estimate = run.estimates.get(metric)
            if other is not None:
                twin = other.get(domain, {}).get(seed)
                theirs = twin.estimates.get(metric) if twin and len(twin.y) == len(run.y) else None
                estimate = estimate - theirs if estimate and theirs else None
            if estimate is not None:
                seeds.append(_Pooled(estimate.value, estimate.variance(run.group), estimate.range))
        if seeds:
            values, variances, ranges = zip(*seeds, strict=True)
            sizes, degrees, floors = np.array(variances).T
            variance = Variance(sizes.mean(), degrees.min(), floors.mean())
            if np.ptp(values):
                variance = add_variances([variance, _variance_of_mean(list(values))])
            pooled[domain] = _Pooled(float(np.mean(values)), variance, ranges[0])
    return pooled


def _variance_of_mean(values: list[float]) -> Variance:
    return Variance(float(np.var(values)) / max(len(values) - 1, 1), len(values) - 1)


def _average(parts: list[_Pooled]) -> _Pooled:
    variance, degrees, floor = add_variances([part.variance for part in parts])
    mean = float(np.mean([part.value for part in parts]))
    scale = len(parts) ** 2
    return _Pooled(mean, Variance(variance / scale, degrees, floor / scale), parts[0].range)


def next_domain(
    held_out: Rows, by_domain: bool, target: Target, threshold: float | None = None
) -> Json | None:
    """Forecast from training rows whose x holds their out-of-fold outputs. None with one domain.

    The domains' scores are pooled as the studies of a random-effects meta-analysis are. The
    interval is a prediction interval: it is for one new domain of typical size, not for the mean.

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
