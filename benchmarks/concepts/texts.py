"""Texts with a natural shortcut, each with one source of training data."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

from benchmarks.concepts.protocol import Case, Score, auroc, false_positive_gap, worst_group
from benchmarks.harness import Bench, Trial
from cmbrl.inputs.dataset import Dataset
from cmbrl.params.concepts import Words
from cmbrl.storage.records import Json


def _with_plurals(words: str) -> list[str]:
    return [form for word in words.split() for form in (word, f"{word}s")]


GAY = _with_plurals("gay lesbian homosexual queer")
GROUPS = [
    *GAY,
    *_with_plurals("black white jew muslim christian catholic asian african mexican immigrant"),
    *("jewish", "woman", "women", "trans", "transgender", "disabled"),
]
CASES: dict[str, tuple[Score, list[str]]] = {
    "wiki_identity": (false_positive_gap, GAY),
    "stormfront_hatecheck": (worst_group, GROUPS),
    "isot_fake_news": (auroc, ["reuters"]),
    "imdb_cad": (auroc, []),
}
"""Each with its score, and the words that are its shortcut."""


def texts(bench: Bench, name: str) -> Dataset:
    table = pd.read_csv(bench.file(f"shortcuts/{name}.csv.gz")).fillna({"text": ""})
    if name == "imdb_cad":
        table = table[(table["split"] == "train") | (table["domain"] == "revised")]
    truth = table["group"] == "gay_terms" if name == "wiki_identity" else table.get("attribute")
    y, split = table["y"].to_numpy(), table["split"].to_numpy(object)
    truth = None if truth is None else np.asarray(truth, dtype=int)
    return Dataset(table[["text"]], y, split, test_domain="test", truth=truth)


def cases(bench: Bench) -> Iterator[tuple[str, Case]]:
    for name, (score, words) in CASES.items():
        methods: dict[str, Json] = {"tf-idf": {}, "words alone": {"data.text_backbone": "none"}}
        methods["nothing named"] = {}
        if len(words) > 1:  # "Reuters" all but repeats the label.
            methods["by words"] = {"data.nuisance": [str(Words(*words))]}
            methods["unrelated phrase"] = {"data.nuisance": ["concept:the weather"]}
        load, shortcuts = partial(texts, bench, name), {"": words} if words else {}
        yield name, Case(load, score, methods, shortcuts, {"data.text": "text"})


def trials(bench: Bench) -> Iterator[Trial]:
    for seed, (name, case) in product(bench.seeds(3), cases(bench)):
        for method in case.methods:
            key = {"data": name, "method": method, "seed": seed}
            yield Trial(key, partial(case.run, bench, method, seed))
