"""How a network's outputs describe p(y | ...), for a class and for a standardised number."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

_LOG_2PI = math.log(2 * math.pi)
_MAX_LOG_VARIANCE = 8.0


@dataclass(frozen=True)
class Categorical:
    """The outputs are logits, one per class."""

    outputs: int

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        # With the classes first, the softmax is vectorised over rows, which is faster for a few.
        return output.movedim(-1, 0).log_softmax(0).gather(0, y[None])[0]

    def observed_and_mean(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return y and E[y] as columns, without the last class, which the others determine."""
        mean = output.movedim(-1, 0).softmax(0)[:-1].movedim(0, -1)
        return one_hot(y, self.outputs)[..., :-1], mean

    def mixture_entropy(self, output: Tensor) -> Tensor:
        """Compute the entropy of the average distribution over the first axis."""
        return torch.special.entr(output.softmax(-1).mean(0)).sum(-1)


@dataclass(frozen=True)
class Gaussian:
    """The outputs are a mean and a log-variance, which is softly bounded."""

    outputs: int = 2

    def moments(self, output: Tensor) -> tuple[Tensor, Tensor]:
        log_variance = _MAX_LOG_VARIANCE * torch.tanh(output[..., 1] / _MAX_LOG_VARIANCE)
        return output[..., 0], log_variance.exp()

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        mean, variance = self.moments(output)
        return -0.5 * ((y - mean) ** 2 / variance + variance.log() + _LOG_2PI)

    def observed_and_mean(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return y[..., None], output[..., :1]

    def mixture_entropy(self, output: Tensor) -> Tensor:
        """Approximate the entropy of the mixture over the first axis by that of a Gaussian."""
        mean, variance = self.moments(output)
        return 0.5 * ((variance.mean(0) + mean.var(0, correction=0)).log() + _LOG_2PI + 1)


Likelihood = Categorical | Gaussian


def likelihood_for(classes: int | None) -> Likelihood:
    return Gaussian() if classes is None else Categorical(classes)


def prediction_loss(output: Tensor, y: Tensor) -> Tensor:
    """Compute each row's cross-entropy for logits, or squared error for one number."""
    if y.is_floating_point():
        return (output[..., 0] - y).square()
    return -Categorical(output.shape[-1]).log_prob(output, y)


def log_probabilities(p: Tensor) -> Tensor:
    """Turn another model's probabilities into logits.

    A forest or a nearest neighbour gives exact zeros, for which one wrong row would have an
    infinite loss. So probabilities are clipped at 0.002 / classes.
    """
    return p.clamp(min=2e-3 / p.shape[-1]).log().log_softmax(-1)
