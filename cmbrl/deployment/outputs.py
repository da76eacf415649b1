"""Outputs as arrays, and their squared error or Brier score, which judges every step."""

import numpy as np
from scipy import special
from torch import Tensor

from cmbrl.inputs.dataset import Array


def as_array(values: Tensor) -> Array:
    values = values.detach().cpu()
    return (values.double() if values.is_floating_point() else values).numpy()


def expected(output: Array) -> Array:
    """Turn logits into probabilities. One column is a number, and stays as it is."""
    return output if output.shape[-1] == 1 else special.softmax(output, axis=-1)


def observed(y: Array, width: int) -> Array:
    """Give a number as a column, and a class as an indicator for each class."""
    return y[:, None] if width == 1 else np.eye(width)[y]


def row_errors(output: Array, y: Array) -> Array:
    return np.square(expected(output) - observed(y, output.shape[-1])).sum(-1)
