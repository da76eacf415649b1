"""Predictions for raw inputs, as the table that `cmbrl predict` and a served model return."""

import warnings
from collections.abc import Callable

import pandas as pd
from torch import Tensor

from cmbrl.audit.batch import TargetBatch
from cmbrl.audit.faults import UNKNOWN
from cmbrl.audit.findings import audit, empty_rows
from cmbrl.inputs.dataset import Array, Inputs
from cmbrl.inputs.reader import Reading
from cmbrl.model.explanation import contributions
from cmbrl.model.trained import Model


def probabilities(logits: Tensor) -> Array:
    return logits.double().softmax(1).numpy()


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def scaled_inputs(
    model: Model, x: Inputs, device: str, warn: Callable[[str], None] = _warn
) -> tuple[Tensor, Reading]:
    """Read and scale the columns that the model uses, and warn of what is wrong with them.

    The audit looks at the whole batch, but changes no prediction.
    """
    new = TargetBatch.of_columns(model.preprocessing, x, device, model.wanted)
    notes = new.reading.notes
    for note in new.reading.warnings:
        warn(note)
    found = audit(model, new, severe_only=True) if model.expectations else empty_rows(model, new)
    for problem in found:
        if problem.fault.problem != UNKNOWN or f"categories of {problem.column}" not in notes:
            warn(f"These rows differ from training. {problem}")
    return new.x, new.reading


def prediction_table(
    model: Model, x: Inputs, device: str, warn: Callable[[str], None] = _warn, explain: bool = False
) -> pd.DataFrame:
    """Predict a row for each input, in order. An unreadable image gets an `error` instead."""
    scaled, reading = scaled_inputs(model, x, device, warn)
    output, target = model.outputs(scaled, device), model.preprocessing.target
    table = pd.DataFrame({"prediction": model.decode(output)})
    if target.labels is not None:
        names = [f"probability_{label}" for label in target.labels]
        table = table.join(pd.DataFrame(probabilities(output), columns=names))
    if explain:
        table = table.join(contributions(model, scaled, device).add_prefix("contribution_"))
    return model.preprocessing.reader.annotate(table, x, reading)
