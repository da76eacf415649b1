"""Least squares without an intercept, for arrays and for tensors on any device."""

import torch

from cmbrl.utils.outputs import Values, as_tensor, like


def ridge(x: Values, y: Values, penalty: float = 0.0) -> Values:
    """Find the slopes w that minimise |y - x w|² + penalty |w|².

    `y` has one column or several. Without a penalty, collinear columns share their slope.

    >>> x = torch.tensor([[1.0], [1.0]])
    >>> ridge(x, torch.tensor([3.0, 5.0])), ridge(x, torch.tensor([3.0, 5.0]), penalty=2)
    (tensor([4.]), tensor([2.]))
    """
    inputs, targets = as_tensor(x).double(), as_tensor(y).double()
    gram = inputs.T @ inputs
    gram.diagonal().add_(penalty)
    if penalty:
        slopes = torch.linalg.solve(gram, inputs.T @ targets)
    else:
        slopes = torch.linalg.pinv(gram, rtol=1e-12, hermitian=True) @ (inputs.T @ targets)
    return like(x, slopes.to(as_tensor(x).dtype))


def residuals(y: Values, given: Values) -> Values:
    """Subtract from `y` its least-squares fit on the columns of `given`."""
    return y - given @ ridge(given, y)
