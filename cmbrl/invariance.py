"""The invariance check on its own, for the predictions of any model."""

from typing import Any

import numpy as np

from cmbrl.errors import InputError, listing
from cmbrl.evaluation.invariance import Invariance, invariance_of
from cmbrl.inputs.arguments import as_column, refuse_other_order
from cmbrl.inputs.dataset import Dataset, checked_weights
from cmbrl.inputs.predictions import read_predictions
from cmbrl.io.arrays import from_other_libraries
from cmbrl.shortcuts.slopes import MIN_ROWS
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import one_thread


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
    if (found := invariance_of(rows)) is None:
        raise InputError(
            f"The check needs two domains where the prediction varies, each with {MIN_ROWS} rows "
            f"or groups outside its largest class. The domains are {listing(rows.domains)}."
        )
    return found


def _as_rows(prediction: Any, y: Any, domains: Any, groups: Any, classes: Any, weight: Any) -> Rows:
    """Check the arguments, and give the rows that have a weight, with their outputs as x."""
    y, domains = as_column(y), as_column(domains, "domains")
    groups = None if groups is None else as_column(groups, "groups")
    weight = np.ones(len(y)) if weight is None else as_column(weight, "sample_weight")
    parts = {"prediction": prediction, "domains": domains, "groups": groups}
    for name, part in (parts | {"sample_weight": weight}).items():
        if part is not None and np.shape(part)[:1] != y.shape:
            raise InputError(f"y has {len(y):,} rows, and {name} the shape {np.shape(part)}.")
    classes = None if classes is None else as_column(classes, "classes").tolist()
    weight = checked_weights(weight, "sample_weight")
    predicted, kept = read_predictions(prediction, y, classes), np.flatnonzero(weight)
    return predicted.take(kept).as_rows(Dataset(y, y, domains, groups, weight=weight).subset(kept))
