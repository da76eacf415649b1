"""Compare methods over several unseen domains and seeds, and say which differences are real."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cmbrl.evaluation.intervals import Estimate, Range, interval_of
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

    @cached_property
    def estimates(self) -> Estimates:
        return estimates(self.output, self.y, self.unit, self.weight, self.threshold)


Results = Mapping[str, Mapping[str, Mapping[int, Unseen]]]
"""By method, domain and seed."""


class _Pooled(NamedTuple):
    value: float
    variance: float
    groups: int
    range: Range

    def scores(self, metric: str, level: float = 0.05) -> Json:
        return {metric: self.value, "intervals": {metric: interval_of(*self, level)}}


def compare(results: Results, metric: str) -> Json:
    """Give each method's scores, and its differences from the first method.

    Averages are over the domains that every method has a score for, so they are all alike. The
    intervals of the differences are widened for the number of methods (Bonferroni).
    """
    first, *others = results
    scores = {method: _by_domain(own, None, metric) for method, own in results.items()}
    shared = [domain for domain in scores[first] if all(domain in own for own in scores.values())]
    found: Json = {"domains": shared, "scores": {}, "differences": {}}
    for method, own in scores.items():
        each = {domain: pooled.scores(metric) for domain, pooled in own.items()}
        average = _average([own[domain] for domain in shared]).scores(metric) if shared else None
        found["scores"][method] = {"per_domain": each, "average": average}
    for method in others:
        own, level = _by_domain(results[first], results[method], metric), 0.05 / len(others)
        if parts := [own[domain] for domain in shared if domain in own]:
            values, here = [part.value for part in parts], _average(parts)
            between = max(np.var(values) / max(len(values) - 1, 1), here.variance)
            found["differences"][method] = {
                "here": here.scores(metric, level),
                "anywhere": _Pooled(here.value, between, len(values), "any").scores(metric, level),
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
        found: list[tuple[Estimate, float, int]] = []
        for seed, run in runs.items():
            estimate = run.estimates.get(metric)
            if other is not None:
                twin = other.get(domain, {}).get(seed)
                theirs = twin.estimates.get(metric) if twin and len(twin.y) == len(run.y) else None
                estimate = estimate - theirs if estimate and theirs else None
            if estimate is not None:
                found.append((estimate, *estimate.variance(run.group)))
        if found:
            values = [estimate.value for estimate, _, _ in found]
            variance = np.mean([v for _, v, _ in found]) + np.var(values) / max(len(values) - 1, 1)
            groups = min(count for _, _, count in found)
            pooled[domain] = _Pooled(
                float(np.mean(values)), float(variance), groups, found[0][0].range
            )
    return pooled


def _average(parts: list[_Pooled]) -> _Pooled:
    """The degrees of freedom are Satterthwaite's."""
    values, variances, groups = np.array([part[:3] for part in parts]).T
    degrees = variances.sum() ** 2 / max((variances**2 / (groups - 1).clip(1)).sum(), 1e-300)
    count = 1 if groups.min() < 2 else round(degrees) + 1 if degrees else int(groups.sum())
    return _Pooled(float(values.mean()), variances.sum() / len(parts) ** 2, count, parts[0].range)
