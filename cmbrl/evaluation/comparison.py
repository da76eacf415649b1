"""Compare methods over several unseen domains and seeds, and say which differences are real."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cmbrl.evaluation.intervals import ALPHA, Estimate, Range, Variance, add_variances, interval_of
from cmbrl.evaluation.metrics import Estimates, estimates
from cmbrl.inputs.dataset import Array
from cmbrl.storage.records import Json


@dataclass(frozen=True)
class DomainOutputs:
    """One model's outputs on the domain that it left out."""

    output: Array
    y: Array
    group: Array
    unit: float
    weight: Array | None = None
    threshold: float | None = None
    fixed: bool = False

    @cached_property
    def estimates(self) -> Estimates:
        return estimates(self.output, self.y, self.unit, self.weight, self.threshold, self.fixed)


Results = Mapping[str, Mapping[str, Mapping[int, DomainOutputs]]]
"""The outputs by method, domain and seed."""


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


def _by_domain(
    own: Mapping[str, Mapping[int, DomainOutputs]],
    other: Mapping[str, Mapping[int, DomainOutputs]] | None,
    metric: str,
) -> dict[str, _Pooled]:
    """Average a method's metric, or its difference from the `other`, over each domain's seeds.

    The seeds are scored on the same rows, so more of them do not lower the rows' variance.
    """
    pooled = {}
    for domain, runs in own.items():
        found: list[tuple[Estimate, Variance]] = []
        for seed, run in runs.items():
            estimate = run.estimates.get(metric)
            if other is not None:
                twin = other.get(domain, {}).get(seed)
                theirs = twin.estimates.get(metric) if twin and len(twin.y) == len(run.y) else None
                estimate = estimate - theirs if estimate and theirs else None
            if estimate is not None:
                found.append((estimate, estimate.variance(run.group)))
        if found:
            values = [estimate.value for estimate, _ in found]
            sizes, degrees, floor = np.array([variance for _, variance in found]).T
            of_rows = Variance(sizes.mean(), degrees.min(), floor.mean())
            variance = (
                add_variances([of_rows, _variance_of_mean(values)]) if np.ptp(values) else of_rows
            )
            pooled[domain] = _Pooled(float(np.mean(values)), variance, found[0][0].range)
    return pooled


def _variance_of_mean(values: list[float]) -> Variance:
    return Variance(float(np.var(values)) / max(len(values) - 1, 1), len(values) - 1)


def _average(parts: list[_Pooled]) -> _Pooled:
    variance, degrees, floor = add_variances([part.variance for part in parts])
    mean = float(np.mean([part.value for part in parts]))
    scale = len(parts) ** 2
    return _Pooled(mean, Variance(variance / scale, degrees, floor / scale), parts[0].range)
