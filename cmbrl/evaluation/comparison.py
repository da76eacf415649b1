"""Compare methods over several unseen domains and seeds, and say which differences are real."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cmbrl.evaluation.intervals import ALPHA, Range, Variance, add_variances, interval_of
from cmbrl.evaluation.scores import Predictions
from cmbrl.storage.records import Json

Runs = Mapping[str, Mapping[int, Predictions]]
"""One method's predictions for the domain that it left out, by domain and seed."""
Results = Mapping[str, Runs]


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
