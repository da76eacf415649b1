"""On each real table: adaptation, the audit, and whether the forecast for a new domain holds."""

import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Trial
from benchmarks.new_domain import faults
from benchmarks.new_domain.protocol import (
    LABELS,
    Estimator,
    cross_fitted,
    error,
    labelled_draws,
    predicted,
)
from benchmarks.own_data.splits import Split, real_splits
from cmbrl import load
from cmbrl.inputs.dataset import Dataset
from cmbrl.steps.evaluate import Evaluation
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

MATTERS, PLANTED_COLUMNS, AUDITED_ROWS = 0.01, 2, 1_000
BATCHES, AUDITED_DOMAINS = (1, 20, 1_000), 5


def _case(split: Split, bench: Bench, seed: int) -> Json:
    task = "regression" if split.classes is None else "classification"
    dataset = Dataset(split.x, split.y, split.domain, test_domain=split.domain[~split.seen][0])
    job = Job(bench.params(seed, {"data.task": task}), lambda: dataset).run_all()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        job.evaluation.model.save(Path(folder))
        model = load(folder)
        return {
            **_adapted(model, split, seed),
            "fit_seconds": sum(job.seconds.values()),
            **_audited(model, job.evaluation, split, seed),
            **_covered(job.evaluation.metrics),
        }


def _adapted(model: Estimator, split: Split, seed: int) -> Json:
    x, y, classes, new = split.x, split.y, split.classes, ~split.seen
    adapted = cross_fitted(
        split, seed, lambda seen, rest: predicted(model.adapt(seen), rest, classes)
    )
    found = {"error": error(predicted(model, x[new], classes), y[new], classes)}
    found["without_labels"], pairs = error(adapted, y[new], classes), []
    for seen, scored in labelled_draws(split, seed):
        known = np.arange(len(seen)) < LABELS
        known &= classes is None or np.isin(y[seen], model.classes_)
        own = model.adapt(x.iloc[seen], np.where(known, y[seen], np.nan))
        pairs.append(
            [error(predicted(m, x.iloc[scored], classes), y[scored], classes) for m in (model, own)]
        )
    if pairs:
        found["before_labels"], found["with_labels"] = np.mean(pairs, 0).tolist()
    many, started = x.iloc[np.resize(new.nonzero()[0], 10_000)], time.perf_counter()
    model.adapt(many)
    return found | {"adapt_seconds": time.perf_counter() - started}


def _audited(model: Estimator, evaluation: Evaluation, split: Split, seed: int) -> Json:
    """Plant each fault in the columns that matter most, if the new domain fills them."""
    rng, x = numpy_generator(seed, "faults"), split.x[~split.seen][:AUDITED_ROWS]
    assert evaluation.model.expectations is not None
    reliance, counts = evaluation.model.expectations.reliance, dict[str, int]()
    fields = sorted(evaluation.model.needed_fields(), key=lambda field: -reliance[field.name])
    for kind, planted in (("number", faults.OF_NUMBERS), ("category", faults.OF_CATEGORIES)):
        names = [
            field.name for field in fields if field.kind == kind and reliance[field.name] >= MATTERS
        ]
        names = [
            n
            for n in names
            if x[n].notna().mean() > 0.5 and x[n].nunique() > 2 * (kind == "number")
        ]
        for name in names[:PLANTED_COLUMNS]:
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
