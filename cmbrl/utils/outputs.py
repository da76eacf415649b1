"""The arithmetic of a model's outputs, for tensors and arrays alike.

An output is a row of logits for classes, and one standardised number for regression.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

Values = TypeVar("Values", Tensor, NDArray[Any])


def as_array(values: Tensor) -> NDArray[Any]:
    values = values.detach().cpu()
    return (values.double() if values.is_floating_point() else values).numpy()


def as_tensor(values: Values) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(values.copy())


def like(given: Values, result: Tensor) -> Values:
    """Return the result as an array if `given` is one."""
    return result if isinstance(given, Tensor) else as_array(result)


def expected(output: Values) -> Values:
    """Turn logits into probabilities. One column is a number, and stays as it is."""
    return output if output.shape[-1] == 1 else like(output, as_tensor(output).softmax(-1))


def observed(y: Values, width: int) -> Values:
    """Give a number as a column, and a class as an indicator for each class."""
    if width == 1:
        return y[:, None]
    return like(y, torch.nn.functional.one_hot(as_tensor(y).long(), width).float())


def row_errors(output: Values, y: Values) -> Values:
    """Compute each row's squared error, or for classes its Brier score."""
    return ((expected(output) - observed(y, output.shape[-1])) ** 2).sum(-1)


def normal_scores(y: Values) -> Values:
    """Replace each value by the normal quantile of its mid-rank."""
    _, index, counts = as_tensor(y).unique(return_inverse=True, return_counts=True)
    return like(y, torch.special.ndtri((counts.cumsum(0) - counts / 2).double() / len(y))[index])


def blanked(x: Tensor, columns: list[int]) -> Tensor:
    """Set those columns to zero, which is their training mean and stands for an empty cell."""
    return x.index_fill(1, torch.tensor(columns, dtype=torch.long, device=x.device), 0)


def blanking_effects(
    predict: Callable[[Tensor], Tensor], x: Tensor, column_sets: Sequence[list[int]]
) -> Tensor:
    """Measure what each set of columns adds to a prediction: that for x, less that without them.

    The result has the shape (sets, rows, outputs). Its variance over the rows is the set's
    importance by occlusion.

    >>> slopes = torch.tensor([[2.0], [3.0]])
    >>> blanking_effects(lambda x: x @ slopes, torch.ones(1, 2), [[0], [1]]).flatten()
    tensor([2., 3.])
    """
    outputs = torch.stack([predict(blanked(x, columns)) for columns in [[], *column_sets]])
    return outputs[0] - outputs[1:]
