"""How often 90% intervals and sets hold the label in a left-out domain, beside MAPIE's.

MAPIE gets the same kind of model: the average of the folds' models, with the validation rows that
they never saw as its calibration set. That is ordinary split conformal prediction.
"""

from importlib.util import find_spec
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from benchmarks.new_domain.protocol import Estimator
from cmbrl import CMBRLRegressor
from cmbrl.inputs.dataset import Array
from cmbrl.model.conformal import LEVEL
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import as_array, expected

LOW_COVERAGE = 0.8


def _measured(regions: Array, y: Array, classes: Array | None) -> tuple[float, float]:
    """Compute the coverage and the mean size. No set holds a class that training lacked."""
    if classes is None:
        held, size = (regions[:, 0] <= y) & (y <= regions[:, 1]), np.ptp(regions, axis=1)
    else:
        held, size = (regions & (y[:, None] == classes)).any(1), regions.sum(1)
    return float(held.mean()), float(size.mean())


def coverage(model: Estimator, x: pd.DataFrame, y: Array) -> tuple[float, float]:
    if isinstance(model, CMBRLRegressor):
        return _measured(model.predict_interval(x, LEVEL), y, None)
    return _measured(model.predict_set(x, LEVEL), y, model.classes_)


class _Given(BaseEstimator):
    """A fitted model whose inputs are its predictions."""

    def fit(self, x: Array, y: Array) -> Self:
        self.n_features_in_, self.classes_ = x.shape[1], np.arange(x.shape[1])
        return self


class _GivenNumbers(RegressorMixin, _Given):
    def predict(self, x: Array) -> Array:
        return x[:, 0]


class _GivenClasses(ClassifierMixin, _Given):
    def predict(self, x: Array) -> Array:
        return x.argmax(1)

    def predict_proba(self, x: Array) -> Array:
        return x


def split_conformal(held_out: Array, y: Array, output: Array, truth: Array) -> tuple[float, float]:
    """Calibrate MAPIE on outputs with the labels `y`, and measure it on those with `truth`."""
    from mapie.classification import SplitConformalClassifier
    from mapie.regression import SplitConformalRegressor

    held_out, output = expected(held_out), expected(output)
    peer: Any
    if output.shape[1] == 1:
        peer = SplitConformalRegressor(_GivenNumbers().fit(held_out, y), LEVEL, prefit=True)
        return _measured(
            peer.conformalize(held_out, y).predict_interval(output)[1][..., 0], truth, None
        )
    model = _GivenClasses().fit(held_out, y)
    peer = SplitConformalClassifier(model, LEVEL, prefit=True).conformalize(held_out, y)
    return _measured(peer.predict_set(output)[1][..., 0], truth, model.classes_)


def of_mapie(job: Job) -> Json:
    """Empty if MAPIE is not installed."""
    if not find_spec("mapie"):
        return {}
    model, prepared = job.evaluation.model, job.evaluation.prepared
    folds = job.product("train_predictor").by_split["validation"]
    output = folds.outputs(model.encode(prepared.test.x, model.params.device)[:, folds.blanket])
    parts = job.evaluation.outputs["validation"], prepared.validation.y, output, prepared.test.y
    share, size = split_conformal(*map(as_array, parts))
    return {"mapie_coverage": share, "mapie_size": size * model.preprocessing.target.std}
