"""Phase II alone, as a scikit-learn feature selector."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from cmbrl.coding.tables import TableReader
from cmbrl.data.arguments import as_dataset, record_features
from cmbrl.data.dataset import Array, ImageFiles
from cmbrl.data.prepare import prepare
from cmbrl.errors import InputError
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.progress import show_progress
from cmbrl.runtime import seed_from
from cmbrl.training import screen, verify


class MarkovBlanketSelector(SelectorMixin, BaseEstimator):
    """Selects the columns given which the label is independent of all the others.

    Parameters
    ----------
    level : the false discovery rate.
    task : "classification", "regression", or "auto" to tell from the labels.
    params : any other parameters of params.yaml, such as {"blanket.max_rows": 50_000}.
    device, random_state, verbose : as for `CMBRLClassifier`.

    Attributes
    ----------
    blanket_ : the indices of the selected columns.
    tests_ : a data frame with every test: `latent` and its `name`, `given`, `estimate` in nats,
        `p_value` and the decision `dependent`. Each category of a column is tested by itself.
    """

    def __init__(
        self,
        level: float = 0.05,
        *,
        task: str = "auto",
        params: Mapping[str, Any] | None = None,
        device: str = "auto",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.level = level
        self.task = task
        self.params = params
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        own = {
            "seed": seed_from(self.random_state),
            "device": self.device,
            "data": {"task": self.task, "validation": 0},
            "blanket": {"level": self.level, "lenient": False},
        }
        params = apply_method(override(override(Params(), own), self.params or {}))
        dataset = as_dataset(X, y, groups=groups)
        if isinstance(dataset.x, ImageFiles) or dataset.x.ndim != 2:
            raise InputError("X must have two axes: rows and columns.")
        prepared = prepare(dataset, params)
        with show_progress(self.verbose):
            blanket = verify(prepared.training, screen(prepared.training, params), params)

        reader, members = prepared.coding.reader, blanket.members
        given = None
        if isinstance(reader, TableReader):
            members = np.array(reader.sources)[members].tolist()
            given = reader.given if reader.given == list(X.columns) else None
        record_features(self, dataset.x.shape[1], given)
        self.blanket_: Array = np.unique(np.array(members, dtype=int))
        self.tests_: pd.DataFrame = blanket.tests_table(reader.names)
        return self

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        return np.isin(np.arange(self.n_features_in_), self.blanket_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.allow_nan = True
        return tags
