"""A data set with a known shortcut, which no method is given labels of."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score

from benchmarks.harness import Bench
from cmbrl.concepts.reliance import ConceptShare
from cmbrl.inputs.dataset import Array, Dataset
from cmbrl.inputs.prepare import prepare
from cmbrl.params.schema import Params
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import as_array
from cmbrl.utils.runtime import one_thread

FIRST = 5
Score = Callable[[Array, Array, Array, float], Json]
"""Takes the unseen rows' probabilities, classes and `truth`, and the training base rate."""


@dataclass(frozen=True)
class Case:
    load: Callable[[], Dataset]
    score: Score
    methods: Mapping[str, Json]
    """Each with its parameters. `logistic` and `tf-idf` are the peers."""
    shortcuts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The concepts that count as the shortcut: of each class, or under "" of the whole model."""
    values: Json = field(default_factory=dict)

    def run(self, bench: Bench, method: str, seed: int) -> Json:
        data, started = self.load(), time.perf_counter()
        params, found = bench.params(seed, self.values | self.methods[method]), {}
        classes, y = np.unique(data.y, return_inverse=True)
        if method == "nothing named":  # Not even the classes.
            data = replace(data, y=y)
        if method in ("logistic", "tf-idf"):
            origin, p = _peer(method, data, y, params)
        else:
            job = Job(params, lambda: data, scores_only=method != "nothing named").run_all()
            origin = job.rows("test").origin.numpy()
            p = as_array(job.evaluation.outputs["test"].softmax(1))
            if (reliance := job.evaluation.model.reliance) is not None:
                found = self.named(reliance, list(map(str, classes)))
        truth = np.zeros(len(y)) if data.truth is None else data.truth
        base_rate = float(y[np.asarray(data.domain) != data.test_domain].mean())
        scores = self.score(p, y[origin], truth[origin], base_rate)
        return scores | found | {"seconds": time.perf_counter() - started}

    def named(self, reliance: list[ConceptShare], classes: list[str]) -> Json:
        """Count the shortcuts that are among the first concepts, of the model or of their class."""
        hits = 0
        for label, names in self.shortcuts.items():
            towards = str(classes.index(label)) if label in classes else None
            own = [concept for concept in reliance if towards in (None, concept.towards)]
            hits += any(concept.name in names for concept in own[:FIRST])
        first = ", ".join(f"{own.name} {own.share:.0%}" for own in reliance[:FIRST])
        return {"named": hits, "shortcuts": len(self.shortcuts), "first": first}


def _peer(method: str, data: Dataset, y: Array, params: Params) -> tuple[Array, Array]:
    """Fit a logistic regression, whose penalty is cross-validated, on cmbrl's features or words."""
    if method == "tf-idf":
        texts, is_seen = pd.DataFrame(data.x)["text"], np.asarray(data.domain) != data.test_domain
        words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
        seen, unseen = np.flatnonzero(is_seen), np.flatnonzero(~is_seen)
        x, x_unseen = words.fit_transform(texts[is_seen]), words.transform(texts[~is_seen])
        penalties = np.logspace(-1, 2, 4)
    else:
        prepared = prepare(data, params)
        rows = prepared.training.joined(prepared.validation)
        seen, unseen = rows.origin.numpy(), prepared.test.origin.numpy()
        x, x_unseen, penalties = rows.x.numpy(), prepared.test.x.numpy(), np.logspace(-4, -1, 4)
    with one_thread():
        model = LogisticRegressionCV(Cs=penalties, cv=3, scoring="neg_log_loss", max_iter=300)
        return unseen, model.fit(x, y[seen]).predict_proba(x_unseen)


def accuracy(p: Array, y: Array, truth: Array, base_rate: float) -> Json:
    return {"accuracy": float((p.argmax(1) == y).mean())}


def auroc(p: Array, y: Array, truth: Array, base_rate: float) -> Json:
    return {"auroc": float(roc_auc_score(y, p[:, 1]))}


def worst_group(p: Array, y: Array, truth: Array, base_rate: float) -> Json:
    """Score the four groups of label and attribute, with the threshold at the base rate."""
    right = (p[:, 1] >= base_rate) == y
    groups = [right[(y == k) & (truth == value)].mean() for k, value in product((0, 1), repeat=2)]
    return {"worst": float(min(groups))} | auroc(p, y, truth, base_rate)


def false_positive_gap(p: Array, y: Array, truth: Array, base_rate: float) -> Json:
    """Subtract the rate of false positives without the attribute from that with it."""
    alarms, has_it = p[y == 0, 1] >= base_rate, truth[y == 0] == 1
    gap = alarms[has_it].mean() - alarms[~has_it].mean()
    return {"gap": float(gap)} | auroc(p, y, truth, base_rate)
