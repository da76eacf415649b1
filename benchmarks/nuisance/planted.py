"""A nuisance that is as strong in every training domain, and leaks into a table's columns."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
from scipy import stats

from benchmarks.harness import Bench, Trial
from benchmarks.own_data import forms, peers
from benchmarks.own_data.splits import Split
from cmbrl import CMBRLClassifier, CMBRLRegressor
from cmbrl.inputs.dataset import Array
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

STRENGTH = 1.1
LEAKS = ("into new columns", "into the causes")


def leaking(leak: str, classes: int | None, rows: int, seed: int) -> tuple[Split, Split, Array]:
    """Return the table, the same without the leak, and the nuisance, which later reverses."""
    rng = numpy_generator(seed, "leak")
    x, y = forms.synthetic(rng, rows, classes)
    domain = rng.integers(forms.UNSEEN + 1, size=rows)
    s = rng.normal(np.where(domain == forms.UNSEEN, -1, STRENGTH) * stats.zscore(y))
    if leak == "into the causes":
        table = x + np.outer(s, rng.choice([-1, 1], x.shape[1]) * (np.arange(x.shape[1]) < 8))
    else:
        proxies = rng.normal(s, 0.5, (3, rows))
        table = x.assign(first=proxies[0], second=np.exp(proxies[1] / 2), third=proxies[2] > 0)
    honest = Split(x, y, domain, domain != forms.UNSEEN, classes)
    return replace(honest, x=table), honest, s


def _case(bench: Bench, leak: str, classes: int | None, labels: int | str, seed: int) -> Json:
    """The oracle is cmbrl on the table without the leak."""
    split, honest, s = leaking(leak, classes, bench.size(10_000, toy=400), seed)
    seen, kind = split.seen, CMBRLClassifier if classes else CMBRLRegressor
    known = (
        s[seen] if labels == "all" else np.where(np.arange(seen.sum()) < labels, s[seen], np.nan)
    )

    def measured(own: Split, nuisance: Array | None) -> Json:
        model = kind(params=bench.values, random_state=seed)
        fit = partial(model.fit, own.x[seen], own.y[seen], own.domain[seen], nuisance=nuisance)
        return own.measure(lambda _: peers.predictions(fit(), own))

    named, plain, oracle = measured(split, known), measured(split, None), measured(honest, None)
    skills = {"skill": named["skill"], "plain": plain["skill"], "oracle": oracle["skill"]}
    return skills | {"seconds": named["seconds"], "plain_seconds": plain["seconds"]}


def trials(bench: Bench) -> Iterator[Trial]:
    counts: tuple[int | str, ...] = ("all", 200)
    for seed, leak, classes, labels in product(bench.seeds(1), LEAKS, (2, None), counts):
        key = {"leak": leak, "task": "classes" if classes else "numbers", "labels": labels}
        yield Trial(key | {"seed": seed}, partial(_case, bench, leak, classes, labels, seed))
