"""The invariance check on its own, for the predictions of any model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cmbrl.errors import InputError, listing
from cmbrl.inputs.arguments import as_column
from cmbrl.inputs.conversion import from_other_libraries
from cmbrl.inputs.dataset import Array, Dataset
from cmbrl.inputs.labels import domain_names
from cmbrl.inputs.splits import group_numbers
from cmbrl.inputs.target import as_floats
from cmbrl.nn.likelihoods import log_probabilities
from cmbrl.shortcuts.check import compare_slopes
from cmbrl.shortcuts.pools import MIN_ROWS
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import one_thread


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
def check_invariance(prediction: Any, y: Any, domains: Any, groups: Any = None) -> Invariance:
    """Test whether the label follows a model's predictions alike in every domain.

    A model that leans on a shortcut is more right where the shortcut is stronger. The test fits
    the label to the prediction in each domain, and compares the slopes. Base rates may differ.
    It also fails where some domains are merely harder, and it cannot see a shortcut that is
    equally strong in all of them.

    Parameters
    ----------
    prediction : array-like of shape (n_rows, n_classes) or (n_rows,)
        What `predict_proba` gives, with the classes in sorted order, or for numbers what
        `predict` gives. For two classes, the probability of the second will do. The model must
        not have been trained on these rows.
    y : array-like of shape (n_rows,)
        The true labels.
    domains : array-like of shape (n_rows,)
        The domain of each row, such as its hospital.
    groups : array-like of shape (n_rows,), optional
        The subject of each row, such as its patient. The test then counts subjects, and not rows.

    Returns
    -------
    Invariance
        It has the `p_value`, and each domain's figures in the data frame `domains`.

    Raises
    ------
    InputError
        If the arguments do not fit together, or fewer than two domains can be tested.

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
    values = as_floats(np.asarray(from_other_libraries(prediction)), "prediction")
    y, domains = as_column(y), as_column(domains)
    groups = None if groups is None else as_column(groups)
    for name, part in (("prediction", values), ("domains", domains), ("groups", groups)):
        if part is not None and part.shape[:1] != y.shape:
            raise InputError(f"y has {len(y):,} rows, and {name} the shape {part.shape}.")
    if pd.isna(y).any() or not np.isfinite(values).all():
        raise InputError("A label or a prediction is missing or infinite. Leave that row out.")
    output, labels, classes = _outputs(values.reshape(len(y), -1), y)
    u, names = pd.factorize(domain_names(Dataset(values, y, domains)), sort=True)
    group = group_numbers(groups, len(y))
    indices = torch.tensor(u), torch.tensor(group), torch.arange(len(y))
    check = compare_slopes(output, Rows(output, labels, *indices, classes, list(names)))
    if check is None:
        raise InputError(
            f"The check needs two domains where the prediction varies, each with {MIN_ROWS} rows "
            f"or groups outside its largest class. The domains are {listing(names)}."
        )
    table = (
        pd.Series(group)
        .groupby(pd.Index(names[u], name="domain"))
        .agg(rows="size", groups="nunique")
    )
    table = table.assign(tested=table.index.isin(list(check.slopes)), slope=pd.Series(check.slopes))
    return Invariance(check.p_value, check.statistic, check.degrees, table)


def _outputs(values: Array, y: Array) -> tuple[Tensor, Tensor, int | None]:
    """Convert to logits and class numbers with their count, or to a column and numbers."""
    codes, labels = pd.factorize(y, sort=True)
    in_unit_range = bool(((values >= 0) & (values <= 1)).all())
    if values.shape[1] == 1 and not (len(labels) == 2 and in_unit_range):
        return torch.tensor(values), torch.tensor(as_floats(y)), None
    if values.shape[1] == 1:
        values = np.hstack([1 - values, values])
    if not in_unit_range or np.abs(values.sum(1) - 1).max() > 0.01:
        raise InputError("Each row of prediction must hold probabilities that add up to 1.")
    if len(labels) != values.shape[1]:
        if not set(labels) <= set(range(values.shape[1])):
            raise InputError(
                f"prediction has {values.shape[1]} columns, and y has {len(labels):,} classes. "
                "Give y as the number of its class's column."
            )
        codes = y.astype(int)
    return log_probabilities(torch.tensor(values)), torch.tensor(codes), values.shape[1]
