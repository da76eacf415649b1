"""Phase II alone, as a scikit-learn feature selector."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from cmbrl.errors import InputError
from cmbrl.inputs.arguments import as_dataset, record_features
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.prepare import ONE_DOMAIN_WARNING
from cmbrl.params.configurable import Configurable
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.steps.job import Job
from cmbrl.utils import limits
from cmbrl.utils.groups import MIN_GROUPS
from cmbrl.utils.progress import show_progress
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import seed_from


class MarkovBlanketSelector(SelectorMixin, Configurable):
    """Select the label's Markov blanket: the columns that make all the others redundant.

    Parameters
    ----------
    level : float, default=0.05
        The false discovery rate.
    task : {"auto", "classification", "regression"}, default="auto"
        "auto" tells from the labels.
    params : dict, optional
        Any other keys of params.yaml, such as {"blanket.max_rows": 50_000}.
    device, random_state, verbose
        As for `CMBRLClassifier`.

    Attributes
    ----------
    blanket_ : ndarray of int
        The indices of the selected columns.
    tests_ : pandas.DataFrame
        Every test: the `latent` and its `name`, what was `given`, the `estimate` in nats, the
        `p_value` and the decision `dependent`. Each category of a column is tested by itself.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(500, 4))
    >>> selector = MarkovBlanketSelector(params={"blanket.max_steps": 100}, random_state=0)
    >>> selector.fit_transform(X, X[:, 0] + X[:, 2] > 0).shape
    (500, 2)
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

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Find the label's Markov blanket.

        Parameters
        ----------
        X : data frame, array or sparse matrix of shape (n_rows, n_columns)
        y : array-like of shape (n_rows,)
            The labels.
        groups : array-like of shape (n_rows,), optional
            The subject of each row, such as its patient. A subject counts once in the tests,
            which need at least 30 of them.
        sample_weight : array-like of shape (n_rows,), optional
            How much each row counts, such as a survey's weights. The blanket is then that of the
            weighted population. Only the ratios matter, and 0 leaves a row out.

        Returns
        -------
        self

        Examples
        --------
        >>> import numpy as np
        >>> X = np.random.default_rng(0).normal(size=(500, 3))
        >>> selector = MarkovBlanketSelector(params={"blanket.max_steps": 100}, random_state=0)
        >>> selector.fit(X, X[:, 1] > 0).blanket_.tolist()
        [1]
        """
        own = {
            "seed": seed_from(self.random_state),
            "device": self.device,
            "data": {"task": self.task, "validation": 0},
            "blanket": {"level": self.level, "lenient": False},
        }
        params = override(override(Params(), own), self.params or {})
        params = override(params, {"latent.encoder": "identity"})
        dataset = as_dataset(X, y, None, groups, params.data, sample_weight)
        job = Job(params, lambda: dataset)
        needed = (
            f"X must have rows and at most {limits.TESTED_LATENTS:,} columns, and fit in memory."
        )
        if len(dataset.x.shape) != 2:
            raise InputError(needed)
        with show_progress(self.verbose):
            prepared = job.run("prepare")
            reader = prepared.preprocessing.reader
            if reader.sources is None:
                raise InputError(needed)
            _refuse_few_groups(job.rows("training"))
            for note in prepared.summary.notes:
                if note != ONE_DOMAIN_WARNING:
                    warnings.warn(note, stacklevel=2)
            blanket = job.run_all("verify").product("verify")
        # scikit-learn records a frame's names only if they are all text.
        names = list(getattr(X, "column_names", getattr(X, "columns", [])))
        record_features(self, reader.width, names if names == reader.given_names else None)
        self.blanket_: Array = np.unique(np.array(reader.sources)[blanket.selected])
        self.tests_: pd.DataFrame = blanket.tests_table(reader.names)
        return self

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        return np.isin(np.arange(self.n_features_in_), self.blanket_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags


def _refuse_few_groups(rows: Rows) -> None:
    """Raise if there are so few groups that the tests would treat their rows as independent."""
    if (count := len(rows.group.unique())) < min(MIN_GROUPS, len(rows)):
        raise InputError(
            f"There are only {count} groups, and the tests need {MIN_GROUPS} to hold their level. "
            "If the groups are sites whose rows are different people, leave groups out."
        )
