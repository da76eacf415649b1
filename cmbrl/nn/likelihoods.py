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
        return output.gather(-1, y[..., None])[..., 0] - output.logsumexp(-1)

    def residual(self, output: Tensor, y: Tensor) -> Tensor:
        """y - E[y], less the last class, which the others determine."""
        return (one_hot(y, self.outputs) - output.softmax(-1))[..., :-1]

    def mixture_entropy(self, output: Tensor) -> Tensor:
        """The entropy of the average distribution over the first axis."""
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

    def residual(self, output: Tensor, y: Tensor) -> Tensor:
        return y[..., None] - output[..., :1]

    def mixture_entropy(self, output: Tensor) -> Tensor:
        """The entropy of a Gaussian with the variance of the mixture over the first axis."""
        mean, variance = self.moments(output)
        return 0.5 * ((variance.mean(0) + mean.var(0, correction=0)).log() + _LOG_2PI + 1)


Likelihood = Categorical | Gaussian


def likelihood_for(classes: int | None) -> Likelihood:
    return Gaussian() if classes is None else Categorical(classes)
