"""The estimators' `evaluate`."""

from typing import Any

import numpy as np
import pandas as pd

from cmbrl.errors import InputError
from cmbrl.evaluation.labelled import ALL, Labelled, as_table
from cmbrl.evaluation.subgroups import rows_by_value
from cmbrl.inputs.arguments import as_column, refuse_other_order
from cmbrl.inputs.names import Names
from cmbrl.inputs.weights import checked_weights
from cmbrl.model.base import HasModel
from cmbrl.model.conformal import LEVEL


class Evaluated(HasModel):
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
        columns = [_of_length(values, "by", len(x)) for values in _columns(by, X)]
        groups, weight = (
            None if values is None else _of_length(as_column(values, name), name, len(x))
            for name, values in (("groups", groups), ("sample_weight", sample_weight))
        )
        weight = None if weight is None else checked_weights(weight, "sample_weight")
        labels = self._labels(y, len(x))
        labelled = Labelled.of(self._model, x, labels, groups, weight, level, self.device)
        parts = [
            (value if len(columns) == 1 else f"{values.name} = {value}", rows)
            for values in columns
            for value, rows in rows_by_value(values).items()
        ]
        everything = (ALL, np.arange(len(x)))
        return as_table([(name, labelled.scores(rows)) for name, rows in (everything, *parts)])


def _columns(by: Any, x: Any) -> list[pd.Series]:
    if isinstance(by, str):
        if not isinstance(x, pd.DataFrame):
            raise InputError("by names a column, and X is no pandas frame. Pass its values.")
        return [x.rename(columns=str)[Names("column", map(str, x.columns)).find(by)]]
    if isinstance(by, pd.DataFrame):
        return [values for _, values in by.items()]
    if isinstance(by, pd.Series | pd.Categorical):
        return [pd.Series(by)]
    return [] if by is None else [pd.Series(as_column(by, "by"))]


def _of_length(values: Any, name: str, rows: int) -> Any:
    if len(values) != rows:
        raise InputError(f"X has {rows:,} rows, and {name} {len(values):,}. Give one for each row.")
    return values
