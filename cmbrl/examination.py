"""`examine`: what any model's predictions rely on, and in which groups they are weak."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cmbrl.concepts.reliance import ConceptShare, as_reliance_table
from cmbrl.errors import InputError
from cmbrl.evaluation.outside import Examined, with_baseline_shares
from cmbrl.inputs.arguments import as_column, as_dataset, count_rows, refuse_other_order
from cmbrl.inputs.dataset import Dataset, take
from cmbrl.inputs.nuisance import read_by_row
from cmbrl.inputs.predictions import Predicted, read_predictions
from cmbrl.io.arrays import from_other_libraries
from cmbrl.io.files import write_csv
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.storage.files import write_json
from cmbrl.storage.ownership import Output
from cmbrl.storage.records import Json

COMMAND = "cmbrl examine"
GROUP_COLUMNS = (
    *("concept", "kind", "value", "label", "rows"),
    *("score", "low", "high", "expected", "worse"),
)


class Examination:
    """The result of `examine`.

    Attributes
    ----------
    reliance : pandas.DataFrame
        What the predictions rely on, as in an estimator's `reliance_`. With a baseline, it also
        has that model's `baseline_share`, and the concepts that only the baseline relies on.
    groups : pandas.DataFrame
        With labels, a row for each group of `concept`, `value` and `label`, the worst first. Its
        `score` is the accuracy or the mean absolute error, and `low` to `high` is an interval
        that holds for all the groups at once. A group is `worse` if its interval misses the
        `expected` score. With a baseline, it also has the `baseline`'s score, and the paired
        `difference` with `difference_low` and `difference_high`.
    scores : pandas.DataFrame
        With labels, the same for all the rows together, with a row for each metric.
    invariance : Invariance or None
        With labels and domains, the result of `check_invariance`.
    """

    def __init__(self, examined: Examined) -> None:
        self._examined, metrics = examined, examined.metrics
        self.reliance = _reliance_table(metrics)
        self.groups = pd.DataFrame(metrics["groups"] or dict.fromkeys(GROUP_COLUMNS, ()))
        self.groups = self.groups.drop(columns="nuisance", errors="ignore")
        self.scores = _score_table(metrics)
        self.invariance = examined.invariance

    def __repr__(self) -> str:
        from cmbrl.report.examination import summary_lines

        return "\n".join(summary_lines(self._examined.metrics))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write examination.html, metrics.json, reliance.csv and groups.csv.

        Parameters
        ----------
        folder : str or path
            It must be new, empty, or hold an earlier examination, which is replaced.
        """
        from cmbrl.report.examination import render_examination  # Matplotlib is slow to import.

        page = render_examination(self._examined, self._examined.metrics)
        with Output(Path(folder), COMMAND).writing() as new:
            (new / "examination.html").write_text(page, "utf-8")
            write_json(new / "metrics.json", self._examined.metrics)
            write_csv(self.reliance, new / "reliance.csv")
            write_csv(self.groups, new / "groups.csv")


def examine(
    prediction: Any,
    X: Any,
    y: Any = None,
    attributes: Any = None,
    domains: Any = None,
    groups: Any = None,
    params: Any = None,
    *,
    baseline: Any = None,
    classes: Any = None,
    sample_weight: Any = None,
) -> Examination:
    """Say in words what any model's predictions rely on, and find the groups that it fails.

    No model is loaded. The search of Phase II finds the Markov blanket of the predictions among
    named concepts: a table's columns, a text's words, phrases and measured properties of images,
    the attributes and the domain.

    Parameters
    ----------
    prediction : array-like of shape (n_rows, n_classes) or (n_rows,)
        Probabilities, numbers or classes, as `check_invariance` takes them. The scores are too
        good if the model was trained on these rows.
    X : data frame, array, or list of image paths or texts
        The inputs that they were made for, as in `fit`. Name text with `data.text` in `params`.
    y : array-like of shape (n_rows,), optional
        The true labels. Without them there are no scores.
    attributes : data frame or array-like, optional
        Things that the model was not given, such as sex or the scanner.
    domains, groups, sample_weight : array-like of shape (n_rows,), optional
        Each row's source, subject and weight, as in `fit`.
    params : dict, optional
        Keys of params.yaml, such as {"data.text": ["notes"], "evaluation.threshold": 0.2}.
    baseline : like `prediction`, optional
        An earlier model's predictions for the same rows, to compare with.
    classes : array-like of shape (n_classes,), optional
        The class of each column of the predictions, such as the model's `classes_`.

    Returns
    -------
    Examination
        It has the frames `reliance`, `groups` and `scores`, the `invariance`, and `save`.

    Raises
    ------
    InputError
        If the predictions are constant, do not fit the rows or are no probabilities, or an
        attribute repeats the label.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from cmbrl import examine
    >>> X = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 3)), columns=list("abc"))
    >>> found = examine(3 * X["a"] - X["c"], X)
    >>> found.reliance[["name", "share", "towards"]].round(1).to_numpy().tolist()
    [['a', 0.9, 'higher'], ['c', 0.1, 'lower']]
    """
    own = override(Params(), params or {})
    given = {"prediction": prediction, "baseline": baseline, "attributes": attributes}
    refuse_other_order(X=X, y=y, **given)
    rows = count_rows(X, own.data)
    for name, values in given.items():
        if values is not None and (shape := np.shape(values))[:1] != (rows,):
            raise InputError(f"X has {rows:,} rows, and {name} the shape {shape}.")
    labels = np.zeros(rows) if y is None else y
    dataset = as_dataset(X, labels, domains, groups, own.data, sample_weight)
    if attributes is not None:
        attributes = read_by_row(attributes, rows, "attribute", own.data.categorical)
    dataset = replace(
        dataset, nuisance=None if attributes is None else take(attributes, dataset.positions)
    )
    names = None if classes is None else as_column(classes, "classes").tolist()
    models = [prediction] if baseline is None else [prediction, baseline]
    examined = examine_rows(dataset, y is not None, models, own, names)
    for note in examined.metrics["notes"]:
        warnings.warn(note, stacklevel=2)
    return Examination(examined)


def examine_rows(
    dataset: Dataset,
    has_labels: bool,
    models: list[Any],
    params: Params,
    classes: list[Any] | None = None,
) -> Examined:
    """Examine the first of one or two models. Their predictions include the rows left out.

    The data set's `nuisance` holds the attributes.
    """

    def read(values: Any) -> Predicted:
        values, positive = from_other_libraries(values), params.data.positive
        values = take(values if hasattr(values, "iloc") else np.asarray(values), dataset.positions)
        is_single = np.shape(values)[1:] in ((), (1,))
        named = classes or ([positive] if positive and is_single else None)
        return read_predictions(values, dataset.y if has_labels else None, named).ordered(positive)

    attributes = pd.DataFrame(dataset.nuisance).reset_index(drop=True)
    return Examined.of(dataset, attributes, list(map(read, models)), params)


def _reliance_table(metrics: Json) -> pd.DataFrame:
    if "baseline" not in metrics:
        return as_reliance_table([ConceptShare(**own) for own in metrics["reliance"]])
    pairs = with_baseline_shares(metrics)
    table = as_reliance_table([ConceptShare(**own) for own, _ in pairs])
    return table.assign(baseline_share=[share for _, share in pairs])


def _score_table(metrics: Json) -> pd.DataFrame:
    def frame(scores: Json | None, columns: list[str]) -> pd.DataFrame:
        intervals = scores["intervals"] if scores else {}
        rows = {name: [scores[name], *ends] for name, ends in intervals.items() if scores and ends}
        return pd.DataFrame.from_dict(rows, "index", columns=columns)

    table = frame(metrics["scores"], ["score", "low", "high"])
    if "difference" not in metrics:
        return table
    table["baseline"] = table.index.map(metrics["baseline"]["scores"])
    return table.join(
        frame(metrics["difference"], ["difference", "difference_low", "difference_high"])
    )
