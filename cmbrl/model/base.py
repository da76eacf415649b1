"""What every part of a fitted estimator shares: its model, and the reading of new rows."""

import warnings
from dataclasses import replace
from typing import Any, Self

from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from cmbrl.audit.batch import TargetBatch
from cmbrl.errors import InputError
from cmbrl.inputs.arguments import as_column
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.splits import group_numbers
from cmbrl.inputs.weights import checked_weights
from cmbrl.model.prediction import scaled_inputs
from cmbrl.model.trained import Model
from cmbrl.utils.progress import show_progress


class HasModel:
    _model: Model
    device: str
    verbose: bool

    def _adopt(self, model: Model) -> Self:
        raise NotImplementedError

    def _scaled(self, X: Any, every: bool = False) -> Tensor:
        """Read the columns that the model uses, or `every` one. A bad image is an error."""
        check_is_fitted(self)
        reader = self._model.preprocessing.reader
        x = reader.accept(X)
        with show_progress(self.verbose):
            if every and self._model.representation.vae is None:
                scaled, reading = self._model.preprocessing.inputs(x, self.device)
            else:
                scaled, reading = scaled_inputs(self._model, x, self.device)
        for row, reason in sorted(reading.problems.items()):
            raise InputError(f"Cannot read {(reader.pictures(x) or [])[row][:200]}: {reason}.")
        return scaled

    def _outputs(self, X: Any) -> Tensor:
        scaled = self._scaled(X)
        return self._model.outputs(scaled, self.device)

    def _target_batch(self, X: Any, groups: Any = None) -> TargetBatch:
        """Read all the columns that the rows have. An image that cannot be read is skipped."""
        check_is_fitted(self)
        with show_progress(self.verbose):
            new = TargetBatch.of(
                self._model, self._model.preprocessing.reader.accept(X), self.device
            )
        if unread := len(new.reading.problems):
            warnings.warn(f"Skipped {unread:,} images that cannot be read.", stacklevel=3)
        if groups is None:
            return new
        rows = len(new.x)
        return replace(new, person=group_numbers(_for_each_row(groups, "groups", rows), rows))

    def _weights(self, sample_weight: Any, rows: int) -> Array | None:
        if sample_weight is None:
            return None
        return checked_weights(_for_each_row(sample_weight, "sample_weight", rows), "sample_weight")

    def _labels(self, y: Any, rows: int) -> Array:
        """Encode a label for each of that many rows, with NaN where there is none."""
        if len(given := as_column(y)) != rows:
            raise InputError(
                f"X has {rows:,} rows, and y {len(given):,}. Give a label for each row, "
                "with None where it is unknown."
            )
        return self._model.preprocessing.target.encode_some(given)


def _for_each_row(values: Any, name: str, rows: int) -> Array:
    if len(column := as_column(values, name)) != rows:
        raise InputError(f"X has {rows:,} rows, and {name} {len(column):,}. Give one for each row.")
    return column
