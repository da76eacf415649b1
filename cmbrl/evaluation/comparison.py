"""Compare methods over several unseen domains and seeds, and say which differences are real."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cmbrl.evaluation.intervals import Estimate, Range, Variance, interval_of, total
from cmbrl.evaluation.metrics import Estimates
from cmbrl.evaluation.scores import estimates
from cmbrl.inputs.dataset import Array
from cmbrl.storage.records import Json


@dataclass(frozen=True)
class Unseen:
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


Results = Mapping[str, Mapping[str, Mapping[int, Unseen]]]
"""By method, domain and seed."""


class _Pooled(NamedTuple):
    value: float
    variance: Variance
    range: Range

    def scores(self, metric: str, level: float = 0.05) -> Json:
        return {metric: self.value, "intervals": {metric: interval_of(*self, level)}}


def compare(
    results: Results, metric: str, higher_is_better: bool, references: Collection[str] = ()
) -> Json:
    """Rank the methods, best first, and give the `best` one's difference from each other.

    Averages are over the domains that every method has a score for, so they are all alike. One of
    the `references` is never the best. The intervals of the differences are widened for their
    number (Bonferroni): `here` for these domains, and `anywhere` for the mean over similar ones.
    """
    scores = {method: _by_domain(results[method], None, metric) for method in sorted(results)}
    shared = sorted(set.intersection(*map(set, scores.values())))
    sign = -1 if higher_is_better else 1
    order = sorted(scores, key=lambda name: sign * sum(scores[name][d].value for d in shared))
    best = next(name for name in order if name not in references) if shared else None
    found: Json = {"domains": shared, "best": best, "scores": {}, "differences": {}}
    for method in order:
        own = scores[method]
        each = {domain: pooled.scores(metric) for domain, pooled in own.items()}
        average = _average([own[domain] for domain in shared]).scores(metric) if shared else None
        found["scores"][method] = {"per_domain": each, "average": average}
        if best is None or method == best:
            continue
        own = _by_domain(results[best], results[method], metric)
        level = 0.05 / (len(order) - 1)
        if parts := [own[domain] for domain in shared if domain in own]:
            values, here = [part.value for part in parts], _average(parts)
            between = _of_mean(values)
            between = between._replace(value=max(between.value, here.variance.value))
            found["differences"][method] = {
                "here": here.scores(metric, level),
                "anywhere": _Pooled(here.value, between, "any").scores(metric, level),
                "wins": sum(sign * value < 0 for value in values),
            }
    return found


def _by_domain(
    own: Mapping[str, Mapping[int, Unseen]],
    other: Mapping[str, Mapping[int, Unseen]] | None,
    metric: str,
) -> dict[str, _Pooled]:
    """Average over seeds. They share the rows, so they do not lower the rows' own variance."""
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
            sizes, degrees, least = np.array([variance for _, variance in found]).T
            of_rows = Variance(sizes.mean(), degrees.min(), least.mean())
            variance = total([of_rows, _of_mean(values)]) if np.ptp(values) else of_rows
            pooled[domain] = _Pooled(float(np.mean(values)), variance, found[0][0].range)
    return pooled


def _of_mean(values: list[float]) -> Variance:
    return Variance(float(np.var(values)) / max(len(values) - 1, 1), len(values) - 1)


def _average(parts: list[_Pooled]) -> _Pooled:
    variance, degrees, least = total([part.variance for part in parts])
    mean, scale = float(np.mean([part.value for part in parts])), len(parts) ** 2
    return _Pooled(mean, Variance(variance / scale, degrees, least / scale), parts[0].range)
