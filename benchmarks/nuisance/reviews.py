"""Amazon reviews, in which every second category is mostly positive in training."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.harness import Bench, Trial
from benchmarks.nuisance.protocol import Case
from cmbrl.inputs.dataset import Dataset
from cmbrl.utils.runtime import numpy_generator

UNSEEN, KEPT = 0.25, 0.1
"""Training keeps the second share of the rows in which sentiment and attribute disagree."""
METHODS: list[tuple[str, int | str]] = [("plain", 0), ("cmbrl", 200), ("cmbrl", "all")]


def reviews(bench: Bench, seed: int) -> Dataset:
    table = pd.read_csv(bench.file("text/amazon_reviews.csv.gz")).fillna({"text": ""})
    y, attribute = (pd.factorize(table[name], sort=True)[0] % 2 for name in ("y", "domain"))
    rng = numpy_generator(seed, "reviews")
    unseen = rng.random(len(y)) < UNSEEN
    kept = unseen | (y == attribute) | (rng.random(len(y)) < KEPT)
    domain = np.where(unseen, "unseen", "seen")[kept]
    x = table.loc[kept, ["text"]].reset_index(drop=True)
    return Dataset(x, y[kept], domain, test_domain="unseen", truth=attribute[kept])


def trials(bench: Bench) -> Iterator[Trial]:
    for seed in bench.seeds(3):
        case = Case(partial(reviews, bench, seed), bench.params(seed, {"data.text": ["text"]}))
        for method, labels in METHODS:
            key = {"data": "Amazon reviews", "backbone": "MiniLM", "method": method}
            yield Trial(key | {"labels": labels, "seed": seed}, partial(case.run, method, labels))
