"""The invariance check on its own, for the predictions of any model."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from cmbrl.errors import InputError, listing
from cmbrl.inputs.arguments import as_column, refuse_other_order
from cmbrl.inputs.dataset import Array, Dataset, checked_weights, group_numbers, normalised_weights
from cmbrl.inputs.splits import domain_names
from cmbrl.inputs.target import as_floats, class_numbers
from cmbrl.io.arrays import from_other_libraries
from cmbrl.io.cells import key_of
from cmbrl.nn.likelihoods import log_probabilities
from cmbrl.shortcuts.slopes import MIN_ROWS, compare_slopes
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import one_thread

_ADVICE = "Name the class of each column, as in classes=model.classes_."


@dataclass(frozen=True, eq=False)
class Invariance:
    """The result of `check_invariance`.

    Attributes
    ----------
    p_value : float
        Small if the label follows the prediction differently in different domains.
    statistic : float
        Chi-squared, with `degrees` degrees of freedom, if it does not.
    degrees : int
        One less than the number of slopes that were compared.
    domains : pandas.DataFrame
        A row for each domain: its `rows`, its `groups`, whether it was `tested`, and the `slope`
        of the label on the prediction. A calibrated model has the slope 1. Domains with under
        ten rows, or groups, outside their largest class are pooled, and share a slope.
    """

    p_value: float
    statistic: float
    degrees: int
    domains: pd.DataFrame


@one_thread()
def check_invariance(
    prediction: Any,
    y: Any,
    domains: Any,
    groups: Any = None,
    classes: Any = None,
    sample_weight: Any = None,
) -> Invariance:
    """Test whether the label follows a model's predictions alike in every domain.

    A model that leans on a shortcut is more right where the shortcut is stronger. The test fits
    the label to the prediction in each domain, and compares the slopes. Base rates may differ.
    It also fails where some domains are merely harder, and it cannot see a shortcut that is
    equally strong in all of them.

    Parameters
    ----------
    prediction : array-like of shape (n_rows, n_classes) or (n_rows,)
        What `predict_proba` gives, or for numbers what `predict` gives. For two classes, the
        probability of the second will do. The model must not have been trained on these rows.
    y : array-like of shape (n_rows,)
        The true labels.
    domains : array-like of shape (n_rows,)
        The domain of each row, such as its hospital.
    groups : array-like of shape (n_rows,), optional
        The subject of each row, such as its patient. The test then counts subjects, and not rows.
    classes : array-like of shape (n_classes,), optional
        The class of each column of `prediction`, such as the model's `classes_`. By default, a
        frame's column names. An array's columns are taken as the classes of `y` in sorted order,
        as in scikit-learn, but only if `y` has one for each column and nothing contradicts that.
    sample_weight : array-like of shape (n_rows,), optional
        How much each row counts, such as a survey's weights. The slopes are then those of the
        weighted population. Only the ratios matter, and 0 leaves a row out.

    Returns
    -------
    Invariance
        It has the `p_value`, and each domain's figures in the data frame `domains`.

    Raises
    ------
    InputError
        If the arguments do not fit together, a column's class is unclear, or fewer than two
        domains can be tested.

    Examples
    --------
    >>> import numpy as np
    >>> from cmbrl import check_invariance
    >>> rng = np.random.default_rng(0)
    >>> prediction, site = rng.normal(size=2000), np.repeat(["north", "south"], 1000)
    >>> y = np.where(site == "north", 1.0, 0.5) * prediction + 0.3 * rng.normal(size=2000)
    >>> result = check_invariance(prediction, y, site)
    >>> result.p_value < 0.001
    True
    >>> result.domains["slope"].round(1).to_dict()
    {'north': 1.0, 'south': 0.5}
    """
    if domains is None:
        raise InputError("The check compares domains, so it needs each row's domain.")
    refuse_other_order(
        prediction=prediction, y=y, domains=domains, groups=groups, sample_weight=sample_weight
    )
    rows = _as_rows(from_other_libraries(prediction), y, domains, groups, classes, sample_weight)
    check = compare_slopes(rows.x, rows)
    if check is None:
        raise InputError(
            f"The check needs two domains where the prediction varies, each with {MIN_ROWS} rows "
            f"or groups outside its largest class. The domains are {listing(rows.domains)}."
        )
    domain = pd.Index(rows.domains, name="domain")[rows.u.numpy()]
    table = pd.Series(rows.group.numpy()).groupby(domain).agg(rows="size", groups="nunique")
    table = table.assign(tested=table.index.isin(list(check.slopes)), slope=pd.Series(check.slopes))
    return Invariance(check.p_value, check.statistic, check.degrees, table)


def _as_rows(prediction: Any, y: Any, domains: Any, groups: Any, classes: Any, weight: Any) -> Rows:
    """Check the arguments, and give the rows that have a weight, with their outputs as x."""
    values = as_floats(np.asarray(prediction), "prediction")
    y, domains = as_column(y), as_column(domains, "domains")
    groups = None if groups is None else as_column(groups, "groups")
    weight = np.ones(len(y)) if weight is None else as_column(weight, "sample_weight")
    parts = {"prediction": values, "domains": domains, "groups": groups, "sample_weight": weight}
    for name, part in parts.items():
        if part is not None and part.shape[:1] != y.shape:
            raise InputError(f"y has {len(y):,} rows, and {name} the shape {part.shape}.")
    if pd.isna(y).any() or not np.isfinite(values).all():
        raise InputError("A label or a prediction is missing or infinite. Leave that row out.")
    if classes is None:
        classes = _named_classes(prediction, y)
    else:
        classes = as_column(classes, "classes").tolist()
    output, labels, count = _outputs(values.reshape(len(y), -1), y, classes)
    weight = checked_weights(weight, "sample_weight")
    kept = np.flatnonzero(weight)
    u, names = pd.factorize(domain_names(Dataset(values, y, domains))[kept], sort=True)
    group = group_numbers(groups, len(y))[kept]
    columns = output[kept], labels[kept], torch.tensor(u), torch.tensor(group), torch.tensor(kept)
    return Rows(*columns, count, list(names), weight=normalised_weights(weight[kept]))


def _named_classes(prediction: Any, y: Array) -> list[Any] | None:
    """Read the classes from a frame's column names, such as yes or probability_yes."""
    frame = prediction.to_frame() if isinstance(prediction, pd.Series) else prediction
    if not isinstance(frame, pd.DataFrame) or frame.columns.equals(pd.RangeIndex(frame.shape[1])):
        return None
    names = [n.removeprefix("probability_") if isinstance(n, str) else n for n in frame.columns]
    if len(names) > 1:
        return names
    labels = pd.unique(y)  # One column may have any name, and says something only if it is a class.
    return names if len(labels) == 2 and key_of(names[0]) in map(key_of, labels) else None


def _outputs(
    values: Array, y: Array, classes: list[Any] | None
) -> tuple[Tensor, Tensor, int | None]:
    """Convert to logits and class numbers with their count, or to a column and numbers."""
    codes, labels = pd.factorize(y, sort=True)
    in_unit_range = bool(((values >= 0) & (values <= 1)).all())
    if values.shape[1] == 1:
        if classes is None and not (len(labels) == 2 and in_unit_range):
            return torch.tensor(values), torch.tensor(as_floats(y)), None
        values = np.hstack([1 - values, values])
        if classes is not None and len(classes) == 1 and len(labels) == 2:
            classes = list(np.roll(labels, 1 - class_numbers(classes, labels.tolist())[0]))
    if not in_unit_range or np.abs(values.sum(1) - 1).max() > 0.01:
        raise InputError("Each row of prediction must hold probabilities that add up to 1.")
    if classes is None:
        _refuse_unclear_order(values, codes, labels)
    elif not len(classes) == len(set(classes)) == values.shape[1]:
        raise InputError(
            f"The {values.shape[1]} columns of prediction cannot be {listing(classes)}."
        )
    else:
        try:
            codes = np.array(class_numbers(labels, classes))[codes]
        except InputError as error:
            message = f"y does not fit the columns of prediction. {error} {_ADVICE}"
            raise InputError(message) from None
    return log_probabilities(torch.tensor(values)), torch.tensor(codes), values.shape[1]


def _refuse_unclear_order(probabilities: Array, codes: Array, labels: Array) -> None:
    """Refuse to take unnamed columns as the sorted labels, unless nothing speaks against it."""
    count = probabilities.shape[1]
    if len(labels) != count:
        raise InputError(
            f"prediction has {count} columns, and y {len(labels):,} classes. {_ADVICE}"
        )
    if count == 2:
        return  # The other order would only turn the sign of every slope.
    numbers = pd.to_numeric(pd.Series(labels), errors="coerce")
    two_orders = numbers.notna().all() and not numbers.is_monotonic_increasing
    by_class = pd.DataFrame(probabilities).groupby(codes).mean()
    best = linear_sum_assignment(by_class, maximize=True)[1]
    centred, rows = probabilities - probabilities.mean(0), np.arange(len(codes))
    gain = centred[rows, best[codes]] - centred[rows, codes]
    # Chance alone gives the best of all orders about this many standard errors at most.
    if two_orders or gain.sum() > np.sqrt(2 * math.lgamma(count + 1) + 9) * np.linalg.norm(gain):
        raise InputError(
            f"The columns of prediction may not be in the order {listing(labels)}. {_ADVICE}"
        )
