"""The estimators' `predict_interval` and `predict_set`."""

import warnings
from typing import Any

from sklearn.utils.validation import check_is_fitted

from cmbrl.inputs.dataset import Array
from cmbrl.model.base import HasModel
from cmbrl.model.conformal import LEVEL
from cmbrl.model.prediction import caveat


class _Uncertain(HasModel):
    def _regions(self, X: Any, level: float) -> Array:
        check_is_fitted(self)
        note = caveat(self._model, level)
        regions = self._model.outputs_and_regions(self._scaled(X), self.device, level)[1]
        if note:
            warnings.warn(note, stacklevel=3)
        assert regions is not None
        return regions


class WithIntervals(_Uncertain):
    def predict_interval(self, X: Any, level: float = LEVEL) -> Array:
        """Give each row an interval for its label, meant to hold in a new domain.

        This is conformal prediction, calibrated on left-out training domains or on the labels that
        `adapt` was given. Rows like those with large errors get wider intervals.

        Parameters
        ----------
        X : as in `predict`
        level : float, default=0.9
            The share of labels that the intervals should hold, on average over rows and domains.

        Returns
        -------
        ndarray of shape (n_rows, 2)
            The lower and upper ends.

        Warns
        -----
        UserWarning
            If the domains or labels are too few to promise that level. It says what they can.

        Examples
        --------
        >>> import numpy as np
        >>> from cmbrl import CMBRLRegressor
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 4000))
        >>> model = CMBRLRegressor("linear", random_state=0).fit(x[:, None], 10 * x + noise)
        >>> model.predict_interval([[0.5]], 0.95).round().tolist()
        [[3.0, 7.0]]
        """
        regions, target = self._regions(X, level), self._model.preprocessing.target
        return regions * target.std + target.mean


class WithSets(_Uncertain):
    def predict_set(self, X: Any, level: float = LEVEL) -> Array:
        """Give each row the classes that it may have, meant to hold in a new domain.

        This is conformal prediction, calibrated on left-out training domains or on the labels that
        `adapt` was given. A set always has the most likely class.

        Parameters
        ----------
        X : as in `predict`
        level : float, default=0.9
            The share of labels that the sets should hold, on average over rows and domains. It
            does not hold for each class: to catch a rare one, set a threshold by its sensitivity.

        Returns
        -------
        ndarray of bool, of shape (n_rows, n_classes)
            A column for each of `classes_`.

        Warns
        -----
        UserWarning
            If the domains or labels are too few to promise that level. It says what they can.

        Examples
        --------
        >>> import numpy as np
        >>> from cmbrl import CMBRLClassifier
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 1000))
        >>> model = CMBRLClassifier("linear", random_state=0).fit(x[:, None], x > noise)
        >>> model.predict_set([[0], [3]]).tolist()
        [[True, True], [False, True]]
        """
        return self._regions(X, level)[:, self._model.preprocessing.target.sorted_order()]
