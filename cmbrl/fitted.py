"""What a fitted estimator does besides predicting: evaluate, audit, adapt, explain and encode.

`estimator.py` has the rest of the estimators: their parameters, `fit`, and the predictions.
"""

import copy
import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from cmbrl.adaptation.repairs import UNDECIDED
from cmbrl.adaptation.threshold import Goal
from cmbrl.audit.findings import as_frame, audit
from cmbrl.audit.new_rows import NewRows
from cmbrl.errors import InputError
from cmbrl.evaluation.labelled import ALL, Labelled, as_table
from cmbrl.evaluation.subgroups import rows_by_value
from cmbrl.inputs.arguments import as_column, refuse_other_order
from cmbrl.inputs.dataset import Array, checked_weights, group_numbers
from cmbrl.io.cells import Names
from cmbrl.model.adapting import adapt, unchanged
from cmbrl.model.conformal import LEVEL
from cmbrl.model.explanation import contributions
from cmbrl.model.latents import decoded, without_shortcuts
from cmbrl.model.prediction import scaled_inputs
from cmbrl.model.trained import Model
from cmbrl.utils.progress import show_progress


class FittedMixin:
    """The methods that the classifier and the regressor share once they have a model."""

    _model: Model
    device: str
    verbose: bool

    def evaluate(
        self,
        X: Any,
        y: Any,
        by: Any = None,
        groups: Any = None,
        *,
        sample_weight: Any = None,
        level: float = LEVEL,
    ) -> pd.DataFrame:
        """Score the model on labelled rows that it has not learnt from.

        Parameters
        ----------
        X : as in `predict`
        y : array-like of shape (n_rows,)
            The labels. A row with None or NaN is not scored.
        by : array-like of shape (n_rows,), str, or data frame, optional
            Each row's subgroup or batch, or the name of that column in X. A frame gives several.
        groups, sample_weight : array-like of shape (n_rows,), optional
            As in `fit`.
        level : float, default=0.9
            That of the intervals or sets whose `coverage` is measured.

        Returns
        -------
        pandas.DataFrame
            The row "all", and then one for each value of `by`, which for several columns is named
            as "sex = F". It has the number of `rows`, the metrics of metrics.json, and the ends of
            their 95% intervals, as `auroc_low` and `auroc_high`. An undefined figure is NaN.

        Examples
        --------
        >>> from cmbrl import CMBRLClassifier
        >>> model = CMBRLClassifier("linear").fit([[0], [9]] * 10, ["a", "b"] * 10)
        >>> model.evaluate([[2], [7]], ["a", "a"], by=["F", "M"])["accuracy"].to_dict()
        {'all': 0.5, 'F': 1.0, 'M': 0.0}
        """
        refuse_other_order(X=X, y=y, by=by, groups=groups, sample_weight=sample_weight)
        x = self._scaled(X)
        columns = _subgroup_columns(by, X)
        for values in columns:
            _one_for_each_row(values, "by", len(x))
        groups = None if groups is None else _one_for_each_row(groups, "groups", len(x))
        labels, weight = self._labels(y, len(x)), _weights(sample_weight, len(x))
        labelled = Labelled.of(self._model, x, labels, groups, weight, level, self.device)
        parts = [
            (value if len(columns) == 1 else f"{values.name} = {value}", rows)
            for values in columns
            for value, rows in rows_by_value(values).items()
        ]
        everything = (ALL, np.arange(len(x)))
        return as_table([(name, labelled.scores(rows)) for name, rows in (everything, *parts)])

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
        new = self._new_rows(X, groups)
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
        helped on left-out training domains. Score the result on other rows than these.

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
        new = self._new_rows(X, groups)
        target = self._model.preprocessing.target
        goal = Goal.of(
            target, threshold=threshold, sensitivity=sensitivity, specificity=specificity
        )
        labels = None if y is None else self._labels(y, len(new.x))
        weight = _weights(sample_weight, len(new.x))
        model = adapt(self._model, new, labels, goal, weight=weight)
        decisions = model.adaptation.decisions if model.adaptation else []
        if not any(decision.taken for decision in decisions):
            reasons = " ".join(f"{own.step.capitalize()}: {own.reason}" for own in decisions)
            warnings.warn(f"{unchanged(model)} {reasons}", stacklevel=2)
        else:
            for reason in (own.reason for own in decisions if own.reason.endswith(UNDECIDED)):
                warnings.warn(reason, stacklevel=2)
        return copy.copy(self)._adopt(model)  # noqa: SLF001

    def explain(self, X: Any) -> pd.DataFrame:
        """Split each prediction into a contribution of each column.

        They are Shapley values, estimated from a few fixed orders of the columns. A row's
        contributions add up to its prediction less that for an average row. For numbers they are in
        the label's units. For two classes they are log-odds of the positive one, and for more
        they are in the logit of the row's most likely class. They describe the model, and not
        causes.

        Parameters
        ----------
        X : as in `predict`

        Returns
        -------
        pandas.DataFrame
            A row for each input, and a column for each of the table's, which is 0 if the model
            does not use it. For images and wide arrays the columns are the latents.

        Examples
        --------
        >>> from cmbrl import CMBRLRegressor
        >>> model = CMBRLRegressor("linear", params={"data.validation": 0}, random_state=0)
        >>> model = model.fit([[0, 5], [2, 5]] * 20, [10, 30] * 20)
        >>> model.explain([[2, 5]]).round().to_dict("records")
        [{'x0': 10.0, 'x1': 0.0}]
        """
        scaled = self._scaled(X)
        return _indexed_like(X, contributions(self._model, scaled, self.device))

    def transform(self, X: Any) -> Array:
        """Compute the latents that the model predicts from.

        They are free of the shortcuts and nuisances that `predict` ignores. One that is a column or
        a latent is left out, and one that moves the others is projected out of them. If that is not
        enough, each latent keeps only the part that the prediction explains. `encode` gives the
        latents as they are.

        Parameters
        ----------
        X : as in `predict`

        Returns
        -------
        ndarray of shape (n_rows, n_latents)
            A column for each of `get_feature_names_out()`.

        Examples
        --------
        >>> from cmbrl import CMBRLClassifier
        >>> model = CMBRLClassifier("linear").fit([[0, 1], [1, 0]] * 10, [0, 1] * 10)
        >>> model.transform([[0, 1]]).round().tolist()
        [[-1.0, 1.0]]
        """
        scaled = self._scaled(X)
        z = self._model.all_latents(self._model.repaired(scaled), self.device)
        return without_shortcuts(self._model, z).double().numpy()

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the latents that the model predicts from.

        Parameters
        ----------
        input_features : array-like of str, optional
            Not used. It is here for scikit-learn's interface.

        Returns
        -------
        ndarray of str
            The blanket, less any column that the model ignores, such as a shortcut.

        Examples
        --------
        >>> from cmbrl import CMBRLClassifier
        >>> model = CMBRLClassifier("linear").fit([[0, 1], [1, 0]] * 10, [0, 1] * 10)
        >>> model.get_feature_names_out().tolist()
        ['x0', 'x1']
        """
        check_is_fitted(self)
        return np.array(self._model.latent_names(), dtype=object)[self._model.used]

    def encode(self, X: Any) -> pd.DataFrame:
        """Compute every latent, whether the model uses it or not.

        Parameters
        ----------
        X : as in `fit`

        Returns
        -------
        pandas.DataFrame
            A column for each of `latent_names_`. A narrow table's are its columns, standardised.

        Examples
        --------
        >>> from cmbrl import CMBRLClassifier
        >>> model = CMBRLClassifier("linear").fit([[0, 1], [1, 0]] * 10, [0, 1] * 10)
        >>> model.encode([[0, 1]]).round().to_dict("records")
        [{'x0': -1.0, 'x1': 1.0}]
        """
        scaled = self._scaled(X, every=True)
        z = self._model.encode(self._model.repaired(scaled), self.device).double().numpy()
        return _indexed_like(X, pd.DataFrame(z, columns=self._model.latent_names()))

    def decode(self, Z: Any) -> Array:
        """Compute what the decoder makes of some latents.

        Parameters
        ----------
        Z : pandas.DataFrame or array-like of shape (n_rows, n_latents)
            As `encode` gives them.

        Returns
        -------
        ndarray
            The VAE's input, in its own units. Pixels have the shape (n_rows, channels, height,
            width). For photographs it is the backbone's features, and for a table its columns as
            numbers.

        Examples
        --------
        >>> from cmbrl import CMBRLClassifier
        >>> model = CMBRLClassifier("linear").fit([[2, 7], [4, 5]] * 10, [0, 1] * 10)
        >>> model.decode(model.encode([[2, 7]])).round().tolist()
        [[2.0, 7.0]]
        """
        check_is_fitted(self)
        return decoded(self._model, Z)

    def _adopt(self, model: Model) -> Self:
        """Take that model, and set the fitted attributes from it."""
        raise NotImplementedError

    def _scaled(self, X: Any, every: bool = False) -> Tensor:
        """Read the columns that the model uses, or `every` one. A bad image is an error."""
        check_is_fitted(self)
        reader = self._model.preprocessing.reader
        x = reader.accept(X)
        with show_progress(self.verbose):
            if every and self._model.representation.keeps_columns:
                scaled, reading = self._model.preprocessing.inputs(x, self.device)
            else:
                scaled, reading = scaled_inputs(self._model, x, self.device)
        for row, reason in sorted(reading.problems.items()):
            raise InputError(f"Cannot read {(reader.pictures(x) or [])[row][:200]}: {reason}.")
        return scaled

    def _new_rows(self, X: Any, groups: Any) -> NewRows:
        """Read all the columns that the rows have. An image that cannot be read is skipped."""
        check_is_fitted(self)
        with show_progress(self.verbose):
            new = NewRows.of(self._model, self._model.preprocessing.reader.accept(X), self.device)
        if unread := len(new.reading.problems):
            warnings.warn(f"Skipped {unread:,} images that cannot be read.", stacklevel=3)
        if groups is None:
            return new
        rows = len(new.x)
        return replace(new, person=group_numbers(_one_for_each_row(groups, "groups", rows), rows))

    def _labels(self, y: Any, rows: int) -> Array:
        """Encode a label for each of that many rows, with NaN where there is none."""
        if len(given := as_column(y)) != rows:
            raise InputError(
                f"X has {rows:,} rows, and y {len(given):,}. Give a label for each row, "
                "with None where it is unknown."
            )
        return self._model.preprocessing.target.encode_some(given)


def _one_for_each_row(values: Any, name: str, rows: int) -> Array:
    column = as_column(values, name)
    if len(column) != rows:
        raise InputError(f"X has {rows:,} rows, and {name} {len(column):,}. Give one for each row.")
    return column


def _weights(sample_weight: Any, rows: int) -> Array | None:
    if sample_weight is None:
        return None
    return checked_weights(_one_for_each_row(sample_weight, "sample_weight", rows), "sample_weight")


def _subgroup_columns(by: Any, x: Any) -> list[pd.Series]:
    if isinstance(by, str):
        if not isinstance(x, pd.DataFrame):
            raise InputError("by names a column, and X is no pandas frame. Pass its values.")
        return [x.rename(columns=str)[Names("column", map(str, x.columns)).find(by)]]
    if isinstance(by, pd.DataFrame):
        return [values for _, values in by.items()]
    if isinstance(by, pd.Series | pd.Categorical):
        return [pd.Series(by)]
    return [] if by is None else [pd.Series(as_column(by, "by"))]


def _indexed_like(x: Any, table: pd.DataFrame) -> pd.DataFrame:
    return table.set_axis(x.index) if isinstance(x, pd.DataFrame | pd.Series) else table
