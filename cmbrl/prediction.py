"""Predictions for raw inputs, as the table that `cmbrl predict` and a served model return."""

import warnings
from typing import Any

import pandas as pd
from torch import Tensor

from cmbrl.inputs.dataset import Array, Inputs
from cmbrl.inputs.reader import Reader, Reading
from cmbrl.model import Model


def probabilities(logits: Tensor) -> Array:
    return logits.double().softmax(1).numpy()


def model_inputs(reader: Reader, x: Any) -> Inputs:
    """Check an input. Models logged to MLflow by release 0.1.0 call this by name."""
    return reader.accept(x)


def scaled_inputs(model: Model, x: Inputs, device: str) -> tuple[Tensor, Reading]:
    """Read and scale the columns that the model uses, and warn of what is odd about them."""
    scaled, reading = model.preprocessing.inputs(x, device, model.wanted)
    for note in reading.notes.values():
        warnings.warn(note, stacklevel=3)
    return scaled, reading


def prediction_table(model: Model, x: Inputs, device: str) -> pd.DataFrame:
    """Predict a row for each input, in order. An unreadable image gets an `error` instead."""
    scaled, reading = scaled_inputs(model, x, device)
    output, target = model.outputs(scaled, device), model.preprocessing.target
    table = pd.DataFrame({"prediction": target.decode(output)})
    if target.labels is not None:
        names = [f"probability_{label}" for label in target.labels]
        table = table.join(pd.DataFrame(probabilities(output), columns=names))
    return model.preprocessing.reader.annotate(table, x, reading)
