"""Other people's models on the natural shortcuts: `examine` them, and train them under weights."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from benchmarks.concepts import photographs, texts
from benchmarks.concepts.protocol import FIRST, Case
from benchmarks.harness import Bench, Trial
from cmbrl import balancing_weights, examine
from cmbrl.concepts.reliance import ConceptShare
from cmbrl.inputs.dataset import Array, Dataset, ImageFiles
from cmbrl.inputs.images.backbone import load_backbone
from cmbrl.inputs.images.decode import ImageLoader
from cmbrl.inputs.text.words import without
from cmbrl.params.concepts import named_words
from cmbrl.params.parse import flatten
from cmbrl.params.schema import Params
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import CPU, numpy_generator, one_thread

WORDS, EXAMINED = 2_000, 0.3
"""The models read so many words. That share of the training rows is held out, to be examined."""
MODELS: dict[str, Callable[[int, bool], Any]] = {
    "logistic": lambda seed, is_text: LogisticRegression(C=3 if is_text else 0.01, max_iter=300),
    "boosting": lambda seed, _: HistGradientBoostingClassifier(
        max_iter=60, max_depth=4, max_features=0.1, max_bins=16, random_state=seed
    ),
    "network": lambda seed, _: MLPClassifier([32], alpha=0.01, max_iter=20, random_state=seed),
}
PEERS = ("ShortKit-ML", "cleanlab")


def _features(
    data: Dataset, fitted: Array, params: Params, hidden: list[str]
) -> tuple[Array, Array]:
    """Give every row's TF-IDF or its features from the default backbone, and their names."""
    if isinstance(data.x, ImageFiles):
        side = None if params.images.side == "auto" else params.images.side
        x = load_backbone(params.images.backbone, side).embed(ImageLoader(list(data.x.paths)), CPU)
        scaler = StandardScaler().fit(x[fitted])
        return scaler.transform(x), scaler.get_feature_names_out()
    own = np.array(without(hidden, pd.DataFrame(data.x)["text"].tolist()), dtype=object)
    words = TfidfVectorizer(max_features=WORDS, sublinear_tf=True, dtype=np.float32).fit(
        own[fitted]
    )
    return words.transform(own).toarray(), words.get_feature_names_out()


def _run(case: Case, bench: Bench, model: str, seed: int) -> Json:
    data, params = case.load(), bench.params(seed, case.values)
    classes, y = np.unique(data.y, return_inverse=True)
    is_unseen = np.asarray(data.domain) == data.test_domain
    seen = numpy_generator(seed, "outside").permutation(np.flatnonzero(~is_unseen))
    examined, fitted = np.split(seen, [int(EXAMINED * len(seen))])
    (x, names), values = _features(data, fitted, params, []), flatten(params)
    if model in PEERS:
        first = _peer(model, bench, data, examined, x=x[examined], y=y[examined], names=names)
        found = [ConceptShare(name, "", 0, None, "") for name in first]
        return case.named(found, []) | {"first": ", ".join(first[:FIRST])}

    def fit(x: Array, weight: Array | None = None) -> Any:
        learner = MODELS[model](seed, not isinstance(data.x, ImageFiles))
        with one_thread():
            return learner.fit(x[fitted], y[fitted], sample_weight=weight)

    def worst(learner: Any, x: Array) -> Any:
        p, truth = learner.predict_proba(x[is_unseen]), np.asarray(data.truth)[is_unseen]
        return case.score(p, y[is_unseen], truth, float(y[fitted].mean())).get("worst")

    learner, started = fit(x), time.perf_counter()
    p = learner.predict_proba(x[examined])
    reliance = examine(
        p, data.subset(examined).x, params=values, classes=range(p.shape[1])
    ).reliance
    found = [ConceptShare(**own) for own in reliance.to_dict("records")]
    row = case.named(found, list(map(str, classes))) | {"seconds": time.perf_counter() - started}
    if "by words" in case.methods and (before := worst(learner, x)) is not None:
        nuisance = case.methods["by words"]["data.nuisance"]
        weight = balancing_weights(data.subset(fitted).x, y[fitted], nuisance, params=values)
        x = _features(data, fitted, params, named_words(nuisance))[0]
        row |= {"worst": before, "worst_weighted": worst(fit(x, weight), x)}
    return row


def _peer(name: str, bench: Bench, data: Dataset, rows: Array, **arrays: Any) -> list[str]:
    """Ask a peer, in its own environment, what it would name first."""
    arrays["names"] = arrays["names"].astype(str)
    if isinstance(data.x, ImageFiles):
        arrays["paths"] = data.x.paths[rows].astype(str)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "rows.npz"), **arrays)
        python, script = bench.file("peers/bin/python"), Path(__file__).with_name("run_peers.py")
        subprocess.run([python, "-I", script, name, folder], check=True, capture_output=True)
        return list(json.loads(Path(folder, "names.json").read_bytes()))


def trials(bench: Bench) -> Iterator[Trial]:
    """The peers run on the first seed, if the data folder has their environment."""
    for seed in bench.seeds(3):
        of_images = dict(photographs.cases(bench, seed))
        for name, case in (of_images | dict(texts.cases(bench))).items():
            has_peers = seed == bench.first_seed and (bench.data / "peers").is_dir()
            peers = PEERS[: 1 + (name in of_images)] if has_peers else ()
            for model in (*MODELS, *peers) if case.shortcuts and name != "shapes" else ():
                key = {"data": name, "model": model, "seed": seed}
                yield Trial(key, partial(_run, case, bench, model, seed))
