"""The three phases behind scikit-learn's `fit` and `predict`."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from cmbrl.coding.arrays import ArrayReader
from cmbrl.coding.tables import TableReader
from cmbrl.data.arguments import as_dataset, as_inputs, record_features
from cmbrl.data.dataset import Array, ImageFiles
from cmbrl.data.prepare import ONE_DOMAIN_WARNING, prepare
from cmbrl.errors import InputError
from cmbrl.metrics import invariance_summary
from cmbrl.model import Model
from cmbrl.params.methods import chosen_values
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.prediction import model_inputs, probabilities
from cmbrl.progress import show_progress
from cmbrl.runtime import resolve_device, seed_from
from cmbrl.training import train


class _CMBRL(TransformerMixin, BaseEstimator):
    """Learns latents, finds the label's Markov blanket among them, and predicts from those.

    Parameters
    ----------
    method : "cmbrl", "cmbrl-paper", "erm", or another of docs/baselines.md.
    params : any other parameters of params.yaml, such as {"latent.steps": 500}.
    device : "auto", "cpu" or "cuda".
    random_state : a seed, a RandomState, or None for a fresh seed.
    verbose : whether long steps show progress.

    Attributes
    ----------
    blanket_ : the indices of the blanket's latents.
    latent_names_ : a name for every latent; the columns' names if they serve as latents.
    tests_ : a data frame with every test of the search.
    invariance_ : the check's `status` and `p_value`.
    validation_ : scores on held-out rows of the training domains.
    """

    _task: ClassVar[str]

    def __init__(
        self,
        method: str = "cmbrl",
        *,
        params: Mapping[str, Any] | None = None,
        device: str = "auto",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.method = method
        self.params = params
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, domains: Any = None, groups: Any = None) -> Self:
        """`X` is an array, a tensor, a data frame or a list of image paths. `domains` names each
        row's domain. Rows that share a value of `groups` are never split between folds."""
        own = {"method": self.method, "device": self.device, "data.task": self._task}
        own |= {"seed": str(seed_from(self.random_state))}
        params = override(override(Params(), own), self.params or {})
        if params.data.task != self._task:
            raise InputError(f"data.task cannot be changed on a {type(self).__name__}.")
        resolve_device(params.device)
        dataset = as_dataset(X, y, domains, groups)
        float_classes = self._task == "classification" and dataset.y.dtype.kind == "f"
        if float_classes and type_of_target(dataset.y, input_name="y") == "continuous":
            raise InputError("Unknown label type: continuous. Use CMBRLRegressor.")
        with show_progress(self.verbose):
            prepared = prepare(dataset, params)
            for note in prepared.summary.notes:
                if domains is not None or note != ONE_DOMAIN_WARNING:
                    warnings.warn(note, stacklevel=2)
            return self._adopt(train(prepared, params))

    def _adopt(self, model: Model) -> Self:
        self._model = model
        self.blanket_ = np.array(model.blanket.members, dtype=int)
        self.latent_names_ = model.latent_names()
        self.invariance_ = invariance_summary(model)
        self.validation_ = model.validation
        if model.coding.target.labels is not None:
            self.classes_ = model.coding.target.label_array()
        reader = model.coding.reader
        if isinstance(reader, TableReader):
            record_features(self, len(reader.given), reader.given)
        else:
            record_features(
                self, reader.shape[0] if isinstance(reader, ArrayReader) else None, None
            )
        return self

    @property
    def tests_(self) -> pd.DataFrame:
        return self._model.blanket.tests_table(self.latent_names_)

    def _scaled(self, X: Any) -> Tensor:
        check_is_fitted(self)
        reader = self._model.coding.reader
        x = model_inputs(reader, as_inputs(X))
        flat = isinstance(reader, ArrayReader) and len(reader.shape) == 1
        if flat and isinstance(x, np.ndarray) and x.ndim == 2 and x.shape[1] != self.n_features_in_:
            raise InputError(
                f"X has {x.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        with show_progress(self.verbose):
            scaled, problems = self._model.coding.inputs(x, self.device)
        if problems and isinstance(x, ImageFiles):
            row = min(problems)
            raise InputError(f"Cannot read {x.paths[row][:200]}: {problems[row]}.")
        return scaled

    def _outputs(self, X: Any) -> Tensor:
        scaled = self._scaled(X)
        return self._model.outputs(scaled, self.device)

    def predict(self, X: Any) -> Array:
        output = self._outputs(X)
        return self._model.coding.target.decode(output)

    def transform(self, X: Any) -> Array:
        """The blanket's latents. They may still carry a shortcut that `predict` ignores."""
        scaled = self._scaled(X)
        return self._model.latents(scaled, self.device).double().numpy()

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        check_is_fitted(self)
        return np.array(self.latent_names_, dtype=object)[self.blanket_]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write JSON and safetensors files, which `cmbrl.load` and `cmbrl predict` read."""
        check_is_fitted(self)
        self._model.save(Path(folder))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.three_d_array = True
        return tags


class CMBRLClassifier(ClassifierMixin, _CMBRL):
    __doc__ = _CMBRL.__doc__
    _task = "classification"

    def predict_proba(self, X: Any) -> Array:
        """A column for each of `classes_`."""
        return probabilities(self._outputs(X))


class CMBRLRegressor(RegressorMixin, _CMBRL):
    __doc__ = _CMBRL.__doc__
    _task = "regression"


def load(folder: str | os.PathLike[str], device: str = "auto") -> CMBRLClassifier | CMBRLRegressor:
    """The estimator that `save`, `cmbrl run` or `dvc repro` wrote to that folder."""
    model = Model.load(Path(folder))
    kind = CMBRLRegressor if model.coding.target.labels is None else CMBRLClassifier
    stored = model.params
    estimator = kind(stored.method, params=chosen_values(stored) or None, device=device)
    estimator.random_state = stored.seed
    return estimator._adopt(model)
