"""How a network's outputs describe p(y | ...), for a class and for a standardised number.

For classes the outputs are logits. For a number they are a mean, and in Phase II a log-variance.
"""

import math

import torch
from torch import Tensor

LOG_2PI = math.log(2 * math.pi)
MAX_LOG_VARIANCE = 8.0


def prediction_loss(output: Tensor, y: Tensor) -> Tensor:
    """Compute each row's cross-entropy for logits, or squared error for one number."""
    if y.is_floating_point():
        return (output[..., 0] - y).square()
    # With the classes first, the softmax is vectorised over rows, which is faster for a few.
    return -output.movedim(-1, 0).log_softmax(0).gather(0, y[None])[0]


def log_likelihood(output: Tensor, y: Tensor) -> Tensor:
    """Compute each row's log p(y), which is Gaussian for a number."""
    if not y.is_floating_point():
        return -prediction_loss(output, y)
    variance = _variance(output)
    return -0.5 * (prediction_loss(output, y) / variance + variance.log() + LOG_2PI)


def mixture_entropy(output: Tensor, classes: int | None) -> Tensor:
    """Compute the entropy of the average distribution over the first axis.

    For a number, that of a Gaussian with the same variance approximates it.
    """
    if classes is not None:
        return torch.special.entr(output.softmax(-1).mean(0)).sum(-1)
    variance = _variance(output).mean(0) + output[..., 0].var(0, correction=0)
    return 0.5 * (variance.log() + LOG_2PI + 1)


def _variance(output: Tensor) -> Tensor:
    return (MAX_LOG_VARIANCE * torch.tanh(output[..., 1] / MAX_LOG_VARIANCE)).exp()


def log_probabilities(p: Tensor) -> Tensor:
    """Turn another model's probabilities into logits.

    A forest or a nearest neighbour gives exact zeros, for which one wrong row would have an
    infinite loss. So probabilities are clipped at 0.002 / classes.
    """
    return p.clamp(min=2e-3 / p.shape[-1]).log().log_softmax(-1)
