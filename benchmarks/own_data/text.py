"""Texts with each domain left out, beside logistic regression on words and on the same vectors."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from benchmarks.harness import Bench, Trial
from cmbrl.inputs.text.words import TOKENS
from cmbrl.params.schema import Params
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import one_thread, resolve_device

SETS = ("youtube_spam", "amazon_reviews")
PEERS = ("tf-idf", "vectors")
VARIANTS: dict[str, Json] = {"cmbrl": {}, "words alone": {"data.text_backbone": "none"}}


def trials(bench: Bench) -> Iterator[Trial]:
    for name, seed in product(SETS, bench.seeds(1)):
        path = bench.file(f"text/{name}.csv.gz")
        table = pd.read_csv(path).fillna({"text": ""})
        data = {"source": str(path), "target": "y", "domain": "domain", "text": ["text"]}
        for domain in sorted(set(table["domain"])):
            key, values = (
                {"data": name, "test_domain": domain, "seed": seed},
                {"data": {**data, "test_domain": domain}},
            )
            for variant, change in VARIANTS.items():
                yield Trial(
                    {**key, "method": variant},
                    partial(bench.scores, bench.params(seed, values | change)),
                )
            for peer in PEERS:
                yield Trial(
                    {**key, "method": peer}, partial(_peer, peer, table, bench.params(seed, values))
                )


def _peer(peer: str, table: pd.DataFrame, params: Params) -> Json:
    """It has cmbrl's tokens, learns from the validation rows too, and tunes its penalty."""
    texts, seen = (
        list(table["text"].str.strip()),
        (table["domain"] != params.data.test_domain).to_numpy(),
    )
    x: Any
    if peer == "vectors":
        from sentence_transformers import SentenceTransformer

        device = str(resolve_device(params.device))
        x = SentenceTransformer(params.data.text_backbone, device=device).encode(texts)
    else:
        words = TfidfVectorizer(
            token_pattern=TOKENS, ngram_range=(1, 2), min_df=2, sublinear_tf=True
        )
        x = words.fit(np.array(texts, dtype=object)[seen]).transform(texts)
    model = GridSearchCV(LogisticRegression(max_iter=1_000), {"C": [0.3, 1, 3, 10, 30, 100]}, cv=3)
    with one_thread():
        model.fit(x[seen], table["y"][seen])
    return {"accuracy": float(model.score(x[~seen], table["y"][~seen]))}
