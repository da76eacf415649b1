"""The estimators' `audit` and `adapt`. Unlike `fit`, these learn from a new domain."""

import copy
import warnings
from typing import Any, Self

import pandas as pd
from sklearn.utils.validation import check_is_fitted

from cmbrl.adaptation.repairs import UNDECIDED
from cmbrl.audit.batch import TargetBatch
from cmbrl.audit.findings import as_frame, audit
from cmbrl.errors import InputError
from cmbrl.inputs.arguments import as_column, refuse_other_order
from cmbrl.model.adapting import adapt
from cmbrl.model.trained import Model
from cmbrl.utils.progress import show_progress


class Deployed:
    _model: Model
    device: str
    verbose: bool

    def _adopt(self, model: Model) -> Self:
        raise NotImplementedError

    def _target_batch(self, X: Any) -> TargetBatch:
        check_is_fitted(self)
        with show_progress(self.verbose):
            new = TargetBatch.of(
                self._model, self._model.preprocessing.reader.accept(X), self.device
            )
        if unread := len(new.reading.problems):
            warnings.warn(f"Skipped {unread:,} images that cannot be read.", stacklevel=3)
        return new

    def audit(self, X: Any) -> pd.DataFrame:
        """Compare new rows with the training rows, and name what is likely wrong with them.

        It needs no labels. `predict` warns of the severe findings.

        Parameters
        ----------
        X : as in `predict`
            Include any column that was removed as a shortcut, to learn whether it has changed.

        Returns
        -------
        pandas.DataFrame
            A row for each finding: the `column`, the `problem`, the `severity`, the number of
            `rows` that have it, and the `evidence` in words. The severity is "high" if the training
            domains show nothing like it and it moves those rows' predictions, and otherwise "low".

        Examples
        --------
        >>> import pandas as pd
        >>> from cmbrl import CMBRLClassifier
        >>> X = pd.DataFrame({"cholesterol": [150, 190, 230, 270, 310] * 40})
        >>> model = CMBRLClassifier("linear", random_state=0).fit(X, X["cholesterol"] > 240)
        >>> model.audit(X / 38.67)[["column", "problem", "severity"]].to_numpy().tolist()
        [['cholesterol', 'unit or scale', 'high']]
        """
        new = self._target_batch(X)
        return as_frame(audit(self._model, new))

    def adapt(self, X: Any, y: Any = None, *, sensitivity: float | None = None) -> Self:
        """Make a model for the domain that these rows come from. This one stays as it is.

        Without labels it does without empty columns and codes like -999, allows for another class
        rate, and learns what each removed shortcut means there. With labels it also recalibrates,
        and learns more as they grow. Labels judge every step. Without them it takes only those that
        helped when `fit` rehearsed them. Score the result on other rows than these.

        Parameters
        ----------
        X : as in `audit`
            Rows of one domain, drawn as later rows will be. Steps without labels need 50.
        y : array-like of shape (n_rows,), optional
            Their labels, with None or NaN where there is none. It takes 10 to learn from them.
        sensitivity : float, optional
            For two classes, the share of the second class that `predict` should catch.

        Returns
        -------
        estimator
            A new fitted estimator, whose `adaptation_` says what changed and why.

        Raises
        ------
        InputError
            If the model is adapted already, the blanks in `y` seem to stand for a class, or the
            rows are too few for the sensitivity.

        Warns
        -----
        UserWarning
            If nothing was changed, or a column with a severe finding is still read.

        Examples
        --------
        >>> from cmbrl import CMBRLRegressor
        >>> X = [[float(x)] for x in range(100)]
        >>> model = CMBRLRegressor("linear", random_state=0).fit(X, range(100))
        >>> model.adapt(X, range(30, 130)).predict([[50.0]]).round().tolist()
        [80.0]
        """
        refuse_other_order(X=X, y=y)
        new, labels = self._target_batch(X), None
        if y is not None:
            if len(given := as_column(y)) != len(new.x):
                raise InputError(
                    f"X has {len(new.x):,} rows, and y {len(given):,}. Give a label for each row, "
                    "with None where it is unknown."
                )
            labels = self._model.preprocessing.target.encode_some(given)
        model = adapt(self._model, new, labels, sensitivity)
        decisions = model.adaptation.decisions if model.adaptation else []
        if not any(decision.taken for decision in decisions):
            reasons = " ".join(f"{own.step.capitalize()}: {own.reason}" for own in decisions)
            warnings.warn(f"Nothing was changed. {reasons}", stacklevel=2)
        else:
            for own in decisions:
                if own.reason.endswith(UNDECIDED):
                    warnings.warn(own.reason, stacklevel=2)
        return copy.copy(self)._adopt(model)  # noqa: SLF001
