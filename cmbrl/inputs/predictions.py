"""Read the predictions of another model, and match their columns to the labels' classes."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array, Dataset, group_numbers, normalised_weights
from cmbrl.inputs.splits import domain_names
from cmbrl.inputs.target import MAX_INFERRED_CLASSES, as_floats, class_numbers
from cmbrl.io.arrays import from_other_libraries
from cmbrl.io.cells import key_of
from cmbrl.nn.likelihoods import log_probabilities
from cmbrl.utils.rows import Rows

NAME_CLASSES = "Name the class of each column, as in classes=model.classes_."


@dataclass(frozen=True)
class Predicted:
    output: Tensor
    """Logits, or a column of numbers."""
    y: Tensor | None
    """Class numbers or numbers, if there are labels."""
    classes: list[Any] | None
    """The class of each column of the logits."""
    is_guess: bool = False
    """Whether nothing but their sorted order says which column is which class."""
    is_hard: bool = False
    """Whether the model gave classes, and no probabilities."""

    def take(self, rows: Array) -> Self:
        return replace(self, output=self.output[rows], y=None if self.y is None else self.y[rows])

    def ordered(self, positive: str | None) -> Self:
        """Put the positive class of two second, where a threshold applies to it."""
        if positive is None or len(self.classes or []) != 2:
            return self
        assert self.classes is not None
        if class_numbers([positive], self.classes) == [1]:
            return self
        y = None if self.y is None else 1 - self.y
        return replace(self, output=self.output.flip(1), y=y, classes=self.classes[::-1])

    def as_rows(self, dataset: Dataset) -> Rows:
        """Give that data set's rows with the outputs as x. Without labels, y is 0."""
        u, domains = pd.factorize(domain_names(dataset), sort=True)
        return Rows(
            x=self.output,
            y=torch.zeros(len(u)) if self.y is None else self.y,
            u=torch.tensor(u),
            group=torch.tensor(group_numbers(dataset.group, len(u))),
            origin=torch.arange(len(u)),
            classes=len(self.classes) if self.classes else None,
            domains=list(domains),
            weight=normalised_weights(dataset.weight),
        )


def _refuse_gaps(what: str, is_bad: Array) -> None:
    if is_bad.any():
        raise InputError(
            f"The {what} is missing or infinite in {is_bad.sum():,} of {len(is_bad):,} rows, first "
            f"in row {is_bad.argmax() + 1:,} (counting from 1). Fill it in, or leave those out."
        )


def read_predictions(prediction: Any, y: Array | None, classes: list[Any] | None) -> Predicted:
    """Convert probabilities, classes or numbers. `classes` names the columns of probabilities."""
    prediction = from_other_libraries(prediction)
    values = np.asarray(prediction)
    if not values.size or values.ndim not in (1, 2):
        raise InputError(f"prediction needs a row for each row, and has the shape {values.shape}.")
    values = values.reshape(len(values), -1)
    _refuse_gaps("prediction", pd.isna(values).any(axis=1))
    if y is not None:
        _refuse_gaps("label", pd.isna(y))
    if _are_classes(values, y):
        return _from_classes(values[:, 0], y)
    values = as_floats(values, "prediction")
    _refuse_gaps("prediction", ~np.isfinite(values).all(1))
    classes = classes or _named_classes(prediction, y)
    in_unit_range = bool(((values >= 0) & (values <= 1)).all())
    if values.shape[1] == 1:
        if classes is None and not (in_unit_range and (y is None or len(pd.unique(y)) == 2)):
            what = "prediction holds numbers that are no probabilities, so the labels"
            numbers = None if y is None else torch.tensor(as_floats(y, what))
            return Predicted(torch.tensor(values), numbers, None)
        values, classes = np.hstack([1 - values, values]), _both_classes(classes, y)
    if not in_unit_range or np.abs(values.sum(1) - 1).max() > 0.01:
        raise InputError("Each row of prediction must hold probabilities that add up to 1.")
    if classes is not None and not len(classes) == len(set(classes)) == values.shape[1]:
        raise InputError(
            f"The {values.shape[1]} columns of prediction cannot be {listing(classes)}."
        )
    output = log_probabilities(torch.tensor(values))
    if y is None:
        return Predicted(output, None, classes or list(range(values.shape[1])))
    codes, labels = pd.factorize(y, sort=True)
    if classes is None:
        _refuse_unclear_order(values, codes, labels)
        return Predicted(output, torch.tensor(codes), labels.tolist(), is_guess=True)
    try:
        codes = np.array(class_numbers(labels, classes))[codes]
    except InputError as error:
        message = f"y does not fit the columns of prediction. {error} {NAME_CLASSES}"
        raise InputError(message) from None
    return Predicted(output, torch.tensor(codes), classes)


def _are_classes(values: Array, y: Array | None) -> bool:
    """Whether the predictions are words, or a few numbers that are all among the labels."""
    if values.shape[1] > 1:
        return False
    numbers = pd.to_numeric(pd.Series(values[:, 0]), errors="coerce")
    if numbers.isna().all() or y is None:
        return bool(numbers.isna().all())
    labels = pd.Series(pd.unique(y))
    are_few = len(labels) <= MAX_INFERRED_CLASSES
    return bool(are_few and numbers.isin(pd.to_numeric(labels, errors="coerce")).all())


def _from_classes(answers: Array, y: Array | None) -> Predicted:
    """Give each predicted class the probability 1."""
    classes = pd.factorize(answers if y is None else y, sort=True)[1].tolist()
    codes, distinct = pd.factorize(answers)
    known = set(map(key_of, classes))
    words = [own for own in distinct if isinstance(own, str) and key_of(own) not in known]
    if len(words) < len(distinct):  # The labels may lack a class that the model knows.
        classes += words
    chosen = torch.tensor(class_numbers(distinct, classes))[codes]
    output = log_probabilities(torch.nn.functional.one_hot(chosen, len(classes)).double())
    labels = None if y is None else torch.tensor(pd.factorize(y, sort=True)[0])
    return Predicted(output, labels, classes, is_hard=True)


def _named_classes(prediction: Any, y: Array | None) -> list[Any] | None:
    """Read the classes from a frame's column names, such as yes or probability_yes."""
    frame = prediction.to_frame() if isinstance(prediction, pd.Series) else prediction
    if not isinstance(frame, pd.DataFrame) or frame.columns.equals(pd.RangeIndex(frame.shape[1])):
        return None
    names = [n.removeprefix("probability_") if isinstance(n, str) else n for n in frame.columns]
    if len(names) > 1:
        return names
    # One column may have any name, and says something only if it is a class.
    labels = [] if y is None else list(pd.unique(y))
    return names if len(labels) == 2 and key_of(names[0]) in map(key_of, labels) else None


def _both_classes(classes: list[Any] | None, y: Array | None) -> list[Any] | None:
    """Name both classes for one column of probabilities, which is about the second."""
    if y is None and len(classes or []) < 2:
        return [f"not {classes[0]}", *classes] if classes else ["lower", "higher"]
    if y is None or classes is None or len(classes) != 1 or len(pd.unique(y)) != 2:
        return classes
    labels = pd.factorize(y, sort=True)[1].tolist()
    return labels if class_numbers(classes, labels)[0] else labels[::-1]


def _refuse_unclear_order(probabilities: Array, codes: Array, labels: Array) -> None:
    """Refuse to take unnamed columns as the sorted labels, unless nothing speaks against it."""
    count = probabilities.shape[1]
    if len(labels) != count:
        raise InputError(
            f"prediction has {count} columns, and y {len(labels):,} classes. {NAME_CLASSES}"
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
            f"The columns of prediction may not be in the order {listing(labels)}. {NAME_CLASSES}"
        )
