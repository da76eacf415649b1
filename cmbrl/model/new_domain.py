"""The estimators' `audit` and `adapt`. Unlike `fit`, these learn from a new domain."""

import copy
import warnings
from typing import Any, Self

import pandas as pd

from cmbrl.adaptation.repairs import UNDECIDED
from cmbrl.adaptation.threshold import Goal
from cmbrl.audit.findings import as_frame, audit
from cmbrl.inputs.arguments import refuse_other_order
from cmbrl.model.adapting import adapt, unchanged
from cmbrl.model.base import HasModel


class Deployed(HasModel):
    def audit(self, X: Any, groups: Any = None) -> pd.DataFrame:
        """Compare new rows with the training rows, and name what is likely wrong with them.

        It needs no labels. `predict` warns of the severe findings.

        Parameters
        ----------
        X : as in `predict`
            Include any column that was removed as a shortcut, to learn whether it has changed.
        groups : array-like of shape (n_rows,), optional
            As in `fit`, so that many rows of a few unusual people raise no alarm. Without it, and
            in `predict`, people are taken to have as many rows as they had in training.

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
        refuse_other_order(X=X, groups=groups)
        new = self._target_batch(X, groups)
        return as_frame(audit(self._model, new))

    def adapt(
        self,
        X: Any,
        y: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
        *,
        threshold: float | None = None,
        sensitivity: float | None = None,
        specificity: float | None = None,
    ) -> Self:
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
            Their labels, with None or NaN where there is none. Learning takes 10 people's.
            They also calibrate `predict_interval` and `predict_set` for this domain.
        groups : array-like of shape (n_rows,), optional
            The subject of each row, such as its patient. Every step is then judged on other
            subjects than it learnt from. Leave it out if later rows are of these same subjects.
        sample_weight : array-like of shape (n_rows,), optional
            How much each row counts in every step, as in `fit`. Only ratios matter.
        threshold, sensitivity, specificity : float, optional
            For two classes, one of: the probability from which `predict` gives the positive class,
            the share of that class that it should catch, or the share of the other that it should
            clear. `adaptation_` says what the threshold yields.

        Returns
        -------
        estimator
            A new fitted estimator, whose `adaptation_` says what changed and why.

        Raises
        ------
        InputError
            If the model is adapted already, the blanks in `y` seem to stand for a class, or the
            rows are too few to set the threshold.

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
        refuse_other_order(X=X, y=y, groups=groups, sample_weight=sample_weight)
        new, target = self._target_batch(X, groups), self._model.preprocessing.target
        goal = Goal.of(
            target, threshold=threshold, sensitivity=sensitivity, specificity=specificity
        )
        labels = None if y is None else self._labels(y, len(new.x))
        weight = self._weights(sample_weight, len(new.x))
        model = adapt(self._model, new, labels, goal, weight=weight)
        decisions = model.adaptation.decisions if model.adaptation else []
        if not any(decision.taken for decision in decisions):
            reasons = " ".join(f"{own.step.capitalize()}: {own.reason}" for own in decisions)
            warnings.warn(f"{unchanged(model)} {reasons}", stacklevel=2)
        else:
            for own in decisions:
                if own.reason.endswith(UNDECIDED):
                    warnings.warn(own.reason, stacklevel=2)
        return copy.copy(self)._adopt(model)  # noqa: SLF001
