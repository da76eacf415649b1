"""On each real table: adaptation, the audit, and whether intervals and the forecast hold there.

A row also holds all that the benchmark `real` reports, since the model is the same.
"""

import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Bench, Trial
from benchmarks.new_domain import faults
from benchmarks.new_domain.coverage import LOW_COVERAGE, coverage, of_mapie
from benchmarks.new_domain.protocol import (
    LABELS,
    Estimator,
    cross_fitted,
    error,
    labelled_draws,
    predicted,
)
from benchmarks.own_data.real import verdict
from benchmarks.own_data.splits import Split, real_splits
from cmbrl import load
from cmbrl.audit.findings import MIN_IMPACT
from cmbrl.inputs.dataset import Array, Dataset
from cmbrl.steps.evaluate import Evaluation
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

AUDITED_ROWS, AUDITED_DOMAINS = 500, 2
BATCHES = (1, 20, AUDITED_ROWS)


def _case(split: Split, bench: Bench, seed: int) -> Json:
    task = "regression" if split.classes is None else "classification"
    dataset = Dataset(split.x, split.y, split.domain, test_domain=split.domain[~split.seen][0])
    job = Job(bench.params(seed, {"data.task": task}), lambda: dataset).run_all()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        job.evaluation.model.save(Path(folder))
        model, seconds = load(folder), sum(job.seconds.values())
        plain = predicted(model, split.x[~split.seen], split.classes)
        share, size = coverage(model, split.x[~split.seen], split.y[~split.seen])
        return {
            **split.scores(plain),
            **verdict(model),
            "seconds": seconds,
            "fit_seconds": seconds,
            "coverage": share,
            "size": size,
            **of_mapie(job),
            **_adapted(model, plain, split, seed),
            **_audited(model, job.evaluation, split, seed),
            **_covered(job.evaluation.metrics),
        }


def _adapted(model: Estimator, plain: Array, split: Split, seed: int) -> Json:
    x, y, classes, new = split.x, split.y, split.classes, (~split.seen).nonzero()[0]
    seconds, pairs, covered = [], [], []

    def without_labels(seen: pd.DataFrame, rest: pd.DataFrame) -> Array:
        started = time.perf_counter()
        adapted = model.adapt(seen)
        seconds.append(time.perf_counter() - started)
        return predicted(adapted, rest, classes)

    found = {"without_labels": error(cross_fitted(split, seed, without_labels), y[new], classes)}
    for seen, scored in labelled_draws(split, seed):
        known = np.arange(len(seen)) < LABELS
        known &= classes is None or np.isin(y[seen], model.classes_)
        if len(np.unique(y[seen[known]])) == 1:  # Blanks beside one class are refused.
            seen, known = seen[known], known[known]
        own = model.adapt(x.iloc[seen], np.where(known, y[seen], np.nan))
        both = plain[np.searchsorted(new, scored)], predicted(own, x.iloc[scored], classes)
        pairs.append([error(prediction, y[scored], classes) for prediction in both])
        covered.append(coverage(own, x.iloc[scored], y[scored]))
    if pairs:
        found["labelled_coverage"], found["labelled_size"] = np.mean(covered, 0).tolist()
        found["labelled_under"] = float(np.mean([share < LOW_COVERAGE for share, _ in covered]))
        found["before_labels"], found["with_labels"] = np.mean(pairs, 0).tolist()
    return found | {"adapt_seconds": float(np.mean(seconds))}


def _audited(model: Estimator, evaluation: Evaluation, split: Split, seed: int) -> Json:
    """Plant each fault in the column of its kind that matters most, of those that are filled."""
    rng, x = numpy_generator(seed, "faults"), split.x[~split.seen][:AUDITED_ROWS]
    assert evaluation.model.expectations is not None
    reliance, counts = evaluation.model.expectations.reliance, dict[str, int]()
    fields = sorted(evaluation.model.needed_fields(), key=lambda field: -reliance[field.name])
    for kind, planted in (("number", faults.OF_NUMBERS), ("category", faults.OF_CATEGORIES)):
        names = [
            field.name
            for field in fields
            if field.kind == kind and reliance[field.name] >= MIN_IMPACT
        ]
        names = [
            n
            for n in names
            if x[n].notna().mean() > 0.5 and x[n].nunique() > 2 * (kind == "number")
        ]
        for name in names[:1]:
            for fault, problem in planted.items():
                cells = faults.broken(x[name], fault, split.x[name][split.seen], rng)
                own = model.audit(x.assign(**{name: cells})).query("column == @name")
                hits = (
                    True,
                    len(own),
                    problem in set(own["problem"]),
                    "high" in set(own["severity"]),
                )
                for outcome, hit in zip(
                    ("planted", "named", "explained", "severe"), hits, strict=True
                ):
                    counts[f"{outcome}: {fault}"] = counts.get(f"{outcome}: {fault}", 0) + bool(hit)
    held = evaluation.prepared.validation
    domains = [held.origin[held.u == u].numpy() for u in held.u.unique()[:AUDITED_DOMAINS]]
    for size in BATCHES:
        alarms = [_alarm(model, split.x.iloc[rng.permutation(rows)[:size]]) for rows in domains]
        counts[f"alarms: {size}"] = sum(alarms)
    return counts | {"batches": len(domains), "alarm_in_new_domain": int(_alarm(model, x))}


def _alarm(model: Estimator, x: object) -> bool:
    return "high" in set(model.audit(x)["severity"])


def _covered(metrics: Json) -> Json:
    bands, test = (metrics["next_domain"] or {}).get("intervals", {}), metrics["test"]
    return {
        f"covered: {name}": int(low <= test[name] <= high)
        for name, (low, high) in bands.items()
        if test[name] is not None
    }


def trials(bench: Bench) -> Iterator[Trial]:
    for seed in bench.seeds(1):
        for key, split in real_splits(bench.file("real"), seed):
            yield Trial(key, partial(_case, split, bench, seed))
