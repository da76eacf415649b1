"""The learners alone on real tables, beside the other tree libraries on the same rows and folds."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from sklearn import ensemble
from threadpoolctl import threadpool_limits

from benchmarks.harness import Bench, Trial
from cmbrl.datasets.sources import load_dataset
from cmbrl.evaluation.scores import scores
from cmbrl.inputs.dataset import Dataset
from cmbrl.inputs.labels import domain_names
from cmbrl.inputs.prepare import Prepared, prepare
from cmbrl.learners.choice import choose_learner
from cmbrl.nn.likelihoods import log_probabilities
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.storage.records import Json
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import numpy_generator, one_thread

MAX_ROWS, LEFT_OUT = 10_000, 2
OWN = ("network", "linear", "boosting")
REFERENCE = "scikit-learn"
PEERS = ("lightgbm", "xgboost", REFERENCE)


def trials(bench: Bench) -> Iterator[Trial]:
    for path, seed in product(sorted(bench.file("real").glob("*.csv.gz")), bench.seeds(1)):
        data = {"source": str(path), "target": "y", "domain": "domain", "validation": 0}
        params, rng = (
            bench.params(seed, {"data": data, "device": "cpu"}),
            numpy_generator(seed, "rows"),
        )
        dataset: Dataset = load_dataset(params.data, seed)
        dataset = dataset.subset(np.sort(rng.permutation(len(dataset.y))[:MAX_ROWS]))
        for domain in rng.permutation(sorted(set(domain_names(dataset))))[:LEFT_OUT]:
            prepared = prepare(dataset, override(params, {"data.test_domain": domain}))
            key = {"table": path.name.partition(".")[0], "test_domain": domain, "seed": seed}
            for name in (*OWN, *PEERS):
                yield Trial({**key, "learner": name}, partial(_measure, name, prepared, params))


@one_thread()
def _measure(name: str, prepared: Prepared, params: Params) -> Json:
    """`error` is the Brier score or the squared error on the left-out domain."""
    rows, test, target = prepared.training, prepared.test, prepared.preprocessing.target
    folds, started = Folds(rows, params.predictor.folds, params.seed), time.process_time()
    if name in OWN:
        learner = choose_learner(
            override(params, {"predictor.learner": name}).predictor, target.task
        )
        output = learner.fit(rows, folds, params.seed).ensemble.outputs(test.x)
    else:
        with threadpool_limits(1):
            models = _peers(name, rows, folds, params.seed)
        method = "predict" if rows.classes is None else "predict_proba"
        output = torch.tensor(np.mean([getattr(m, method)(test.x.numpy()) for m in models], 0))
        output = output[:, None] if rows.classes is None else log_probabilities(output)
    found = scores(output, test, target) or {}
    error = found["brier"] if "brier" in found else found["rmse"] ** 2
    return {"error": error, "seconds": time.process_time() - started}


def _peers(name: str, rows: Rows, folds: Folds, seed: int) -> list[Any]:
    """Each library stops early on the held-out fold. scikit-learn holds out rows of its own."""
    import lightgbm
    import xgboost

    kind, x, y = (
        "Regressor" if rows.classes is None else "Classifier",
        rows.x.numpy(),
        rows.y.numpy(),
    )
    if name == REFERENCE:
        settings = {
            "learning_rate": 0.05,
            "max_iter": 500,
            "early_stopping": True,
            "max_features": 0.5,
        }
        return [
            getattr(ensemble, f"HistGradientBoosting{kind}")(**settings, random_state=seed).fit(
                x, y
            )
        ]
    shared = {
        "n_estimators": 1_000,
        "learning_rate": 0.05,
        "colsample_bytree": 0.5,
        "subsample": 0.8,
    }
    shared |= {"early_stopping_rounds": 30, "n_jobs": 1, "random_state": seed}
    models = []
    for training, held_out in zip(folds.training, folds.held_out, strict=True):
        scored: dict[str, Any] = {"eval_set": [(x[held_out], y[held_out])]}
        if name == "lightgbm":
            model = getattr(lightgbm, f"LGBM{kind}")(**shared, subsample_freq=1, verbose=-1)
        else:
            model, scored["verbose"] = getattr(xgboost, f"XGB{kind}")(**shared), False
        models.append(model.fit(x[training], y[training], **scored))
    return models
