"""Encode the label as a class number or a standardised value, and decode predictions."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array, Dataset
from cmbrl.inputs.scaler import FENCE, find_outliers, format_values
from cmbrl.inputs.splits import seen_rows
from cmbrl.io.arrays import as_scalars
from cmbrl.io.cells import MISSING, NO_NUMBER, Names, key_of
from cmbrl.io.numbers import NUMERIC_TYPES
from cmbrl.params.schema import DataParams
from cmbrl.utils import limits

MAX_INFERRED_CLASSES = 20
_TRUTH = {"true": "1", "false": "0", "1": "true", "0": "false"}
_NO_AND_YES = {
    ("0", "1"),
    ("-1", "1"),
    ("false", "true"),
    ("f", "t"),
    ("no", "yes"),
    ("n", "y"),
    ("negative", "positive"),
    ("neg", "pos"),
    ("absent", "present"),
}
"""Pairs of labels that say by themselves which is the positive class."""


@dataclass(frozen=True)
class Target:
    """The encoding of the label."""

    labels: list[Any] | None
    """Sorted, except that the positive class of two is the second. None for regression."""
    mean: float = 0.0
    std: float = 1.0
    positive_named: bool = False
    """Whether the user named the positive class."""

    @classmethod
    def fit(cls, y: Array, task: str) -> Self:
        """Learn the classes, or the mean and spread. The task `auto` is inferred from y."""
        distinct = pd.unique(y)
        if len(distinct) < 2:
            raise InputError(
                f"Every training row has the label {str(y[0])!r}, and one class or value alone "
                "leaves nothing to learn."
            )
        is_quantity = False
        if pd.api.types.infer_dtype(distinct) in NUMERIC_TYPES:
            if not np.isfinite(numbers := distinct.astype(float)).all():
                raise InputError("A label is NaN or infinite. Correct it or leave its row out.")
            is_quantity = len(distinct) > (2 if (numbers % 1).any() else MAX_INFERRED_CLASSES)
        if task == "regression" or (task == "auto" and is_quantity):
            values = as_floats(y)
            return cls(None, float(values.mean()), float(values.std()))
        cure = "If the label is a quantity, use --task regression."
        limits.refuse_above(limits.CLASSES, len(distinct), "classes", cure)
        labels = _sorted(list(map(_plain, distinct)))
        return cls(labels[::-1] if _are_no_and_yes(labels[::-1]) else labels)

    @property
    def positive_is_known(self) -> bool:
        return self.positive_named or _are_no_and_yes(self.labels or [])

    def require_positive(self, purpose: str) -> None:
        """Refuse a threshold or its goal unless there are two classes, and a known positive one."""
        if self.labels is None or len(self.labels) != 2:
            raise InputError(f"{purpose} needs a model of two classes.")
        if not self.positive_is_known:
            raise InputError(
                f"{purpose} is about the positive class, which could be either of "
                f"{listing(list(map(str, self.labels)))}. Name it when you train: --positive "
                'CLASS, or params={"data.positive": CLASS}.'
            )

    def sorted_order(self) -> list[int]:
        """List the classes' numbers in the sorted order of their labels, as `classes_` has them."""
        return class_numbers(_sorted(self.labels or []), self.labels or [])

    @property
    def classes(self) -> int | None:
        return None if self.labels is None else len(self.labels)

    @property
    def task(self) -> str:
        return "regression" if self.labels is None else "classification"

    def label_array(self) -> Array:
        """Give the classes as an array that keeps each one's type."""
        mixed = len({type(label) for label in self.labels or []}) > 1
        return np.array(self.labels, dtype=object if mixed else None)

    def encode(self, y: Array) -> Tensor:
        """Convert labels to class numbers, or to standardised values.

        A class that training never saw gets a number past the last, which nothing predicts.
        """
        if self.labels is None:
            return torch.tensor((as_floats(y) - self.mean) / self.std, dtype=torch.float32)
        codes, distinct = pd.factorize(y)
        known = {label: code for code, label in enumerate(self.labels)}
        numbered = [known.setdefault(_plain(label), len(known)) for label in distinct]
        return torch.tensor(numbered, dtype=torch.long)[codes]

    def encode_some(self, y: Array) -> Array:
        """Encode new labels as floats, with NaN for a missing one. An unknown class is an error.

        As in a training file, a blank or "NA" is missing, unless a class has that name.
        """
        codes, distinct = pd.factorize(as_scalars(y, "y"))
        blank = {*MISSING, *NO_NUMBER}.difference(map(key_of, self.labels or []))
        given = np.array([key_of(label) not in blank for label in distinct], dtype=bool)
        values = np.full(len(distinct) + 1, np.nan)  # The code -1 picks the last.
        if self.labels is not None:
            values[:-1][given] = class_numbers(distinct[given], self.labels)
            return values[codes]
        values[:-1][given] = as_floats(distinct[given])
        if np.isinf(values).any():
            raise InputError("A label is infinite. Correct it or leave it empty.")
        y = values[codes]
        if far := [c for c in find_outliers(y)[0] if abs(c - self.mean) > FENCE * self.std]:
            note = f"The label {format_values(far)} looks like a code for 'missing' and is ignored."
            warnings.warn(note, stacklevel=2)
        return (np.where(np.isin(y, far), np.nan, y) - self.mean) / self.std

    def clipped(self, y: Array) -> Array:
        """Clip far outliers among encoded labels, for learning. A score must never use these."""
        known = y[~np.isnan(y)]
        if self.labels is not None or not len(known) or (bounds := _clipping_range(known)) is None:
            return y
        bounds = np.sort([*bounds, -1, 1])[[0, -1]]
        if (known != known.clip(*bounds)).any():
            warnings.warn(_clipping_note(known, bounds), stacklevel=2)
        return y.clip(*bounds)

    def decode(self, output: Tensor) -> Array:
        """Convert a model's outputs to the user's classes or units."""
        if self.labels is None:
            return output[:, 0].double().numpy() * self.std + self.mean
        return self.label_array()[output.argmax(1).numpy()]


def fit_target(dataset: Dataset, unseen: Sequence[str], params: DataParams) -> Target:
    """Fit the label's encoding on the training domains, with any given positive class."""
    target = Target.fit(dataset.y[seen_rows(dataset, unseen)], params.task)
    positive, labels = params.positive, target.labels or []
    if positive is None and len(labels) == 2 and not target.positive_is_known:
        positive = dataset.positive
    if positive is None:
        return target
    if len(labels) != 2:
        has = f"has {len(labels)} classes" if labels else "is a number"
        raise InputError(f"A positive class is one of two, and this label {has}.")
    is_first = class_numbers([positive], labels) == [0]
    return Target(labels[::-1] if is_first else labels, positive_named=True)


def fit_labels(
    dataset: Dataset, unseen: Sequence[str], params: DataParams
) -> tuple[Dataset, Target, Array | None]:
    """Fit the label's encoding, unaffected by a few extreme values.

    Returns the data set without the rows whose label is a code for "missing", the encoding, and
    the two limits to which training should clip the labels, if any.
    """
    target = fit_target(dataset, unseen, params)
    if target.classes is not None:
        return dataset, target, None
    codes, _ = find_outliers(as_floats(dataset.y[seen_rows(dataset, unseen)]))
    reason = f"with the label {format_values(codes)}, which looks like a code for 'missing'"
    dataset = dataset.skipping(np.isin(as_floats(dataset.y), codes), reason)
    y = as_floats(dataset.y[seen_rows(dataset, unseen)])
    if (bounds := _clipping_range(y)) is None:
        return dataset, Target.fit(y, "regression"), None
    note = f"{_clipping_note(y, bounds)} The scores use them as they are."
    dataset = replace(dataset, notes=[*dataset.notes, note])
    return dataset, Target.fit(y.clip(*bounds), "regression"), bounds


def last_category(labels: Any) -> Any:
    """Give the later of an ordered Categorical's two classes. Any other labels give None."""
    dtype = getattr(labels, "dtype", None)
    if not (isinstance(dtype, pd.CategoricalDtype) and dtype.ordered):
        return None
    present = pd.Categorical(labels).remove_unused_categories().categories
    return present[-1] if len(present) == 2 else None


def _are_no_and_yes(labels: list[Any]) -> bool:
    return tuple(map(key_of, labels)) in _NO_AND_YES


def class_numbers(labels: Iterable[Any], classes: list[Any]) -> list[int]:
    """Find each label among the classes, in any letter case or spacing, or as the same number."""
    exact = {label: number for number, label in enumerate(classes)}
    names = Names("class", map(str, classes))

    def number(label: Any) -> int:
        if label in exact:
            return exact[label]
        found = names.get(str(label)) or names.get(_TRUTH.get(key_of(label), str(label)))
        return names.known.index(found or names.find(str(label)))

    return [number(_plain(label)) for label in labels]


def _plain(label: Any) -> Any:
    """Convert a label for JSON. A date or other object becomes its text."""
    label = label.item() if isinstance(label, np.number | np.bool_ | np.str_) else label
    return label if isinstance(label, str | int | float) else str(label)


def _sorted(labels: list[Any]) -> list[Any]:
    return sorted(labels, key=str if any(isinstance(label, str) for label in labels) else None)


def as_floats(y: Array, what: str = "For regression, the labels") -> Array:
    """Convert to floats, or raise an error that starts with `what`."""
    try:
        return y.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be numbers ({error}).") from None


def _clipping_range(y: Array) -> Array | None:
    """Give the range to clip labels to, if a wide gap separates a few of them from all others.

    A long tail is part of the mean that is to be predicted, and is left as it is.
    """
    _, far = find_outliers(y)
    usual = y[~np.isin(y, far)]
    bounds = np.array([usual.min(), usual.max()])
    gaps = np.abs(far - np.clip(far, *bounds))
    return bounds if far and gaps.min() >= FENCE * np.ptp(usual) else None


def _clipping_note(y: Array, bounds: Array) -> str:
    count = int((y != y.clip(*bounds)).sum())
    return (
        f"The label of {count:,} row{'s' * (count > 1)} lies far from all others, so learning "
        "clips it to their range. Check the largest and smallest labels."
    )
