"""The priors p(z | y, u), all cases of one exponential family:

    log p(z | y, u) = T(z) . lambda(y, u) - log C(y, u),    T(z) = [z, z^2, network(z)].

A prior takes the context (y, u) and returns its log-density as a function of z, up to log C. Each
starts as a standard normal, and keeps the coefficient of z^2 negative, as a density needs.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import PriorName

LogDensity = Callable[[Tensor], Tensor]

HIDDEN = 64
NETWORK_STATISTICS = 32
FAINT = 0.01


class Prior(nn.Module):
    """`standard`, the VAE's N(0, I): nothing depends on (y, u)."""

    def __init__(
        self, latents: int, context: int, generator: torch.Generator, smooth: bool
    ) -> None:
        super().__init__()

    def forward(self, context: Tensor) -> LogDensity:
        return lambda z: -0.5 * z.square().sum(-1)


class FactorizedPrior(Prior):
    """The iVAE's: T(z) = [z, z^2], so the latents are independent Gaussians given (y, u)."""

    def __init__(
        self, latents: int, context: int, generator: torch.Generator, smooth: bool
    ) -> None:
        super().__init__(latents, context, generator, smooth)
        self.gaussian_lambda = MLP([context, HIDDEN, 2 * latents], generator, zero_output=True)

    def forward(self, context: Tensor) -> LogDensity:
        linear, log_precision = self.gaussian_lambda(context).chunk(2, -1)
        return lambda z: (z * (linear - 0.5 * log_precision.exp() * z)).sum(-1)


class NonFactorizedPrior(FactorizedPrior):
    """The paper's NF-iVAE: a network of z joins T(z), and lets the latents depend on each other."""

    def __init__(
        self, latents: int, context: int, generator: torch.Generator, smooth: bool
    ) -> None:
        super().__init__(latents, context, generator, smooth)
        self.statistics = MLP([latents, HIDDEN, NETWORK_STATISTICS], generator, smooth=smooth)
        self.network_lambda = MLP(
            [context, HIDDEN, NETWORK_STATISTICS], generator, zero_output=True
        )

    def forward(self, context: Tensor) -> LogDensity:
        gaussian, weights = super().forward(context), self.network_lambda(context)
        return lambda z: gaussian(z) + (self.statistics(z) * weights).sum(-1)


class SharedPrior(FactorizedPrior):
    """The NF-iVAE with a sparser lambda: what couples the latents is the same for every (y, u).

    That is their pairwise products, and a faint network. A strong one would fit the latents as
    the encoder first bends them, and leave it no reason to straighten them.
    """

    def __init__(
        self, latents: int, context: int, generator: torch.Generator, smooth: bool
    ) -> None:
        super().__init__(latents, context, generator, smooth)
        self.pairs = nn.Parameter(torch.zeros(latents, latents))
        self.coupling = MLP([latents, HIDDEN, 1], generator, zero_output=True, smooth=smooth)

    def forward(self, context: Tensor) -> LogDensity:
        gaussian, pairs = super().forward(context), self.pairs.triu(1)
        return lambda z: gaussian(z) + (z @ pairs * z).sum(-1) + FAINT * self.coupling(z)[..., 0]


PRIORS: dict[PriorName, type[Prior]] = {
    "standard": Prior,
    "factorized": FactorizedPrior,
    "nonfactorized": NonFactorizedPrior,
    "shared": SharedPrior,
}
