"""The priors p(z | y, u), all cases of one exponential family:

    log p(z | y, u) = T(z) . lambda(y, u) - log C(y, u),    T(z) = [z, z^2, network(z)].

A prior takes z and the context (y, u). It returns the log-density up to log C, and the score, which
is its gradient in z. The score is written out, so that training differentiates only once. Each
prior starts as a standard normal, and keeps the coefficient of z^2 negative, as a density needs.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from cmbrl.errors import InputError
from cmbrl.nn.mlp import MLP
from cmbrl.utils.plugins import import_object, one_line

HIDDEN = 64
NETWORK_STATISTICS = 32
FAINT = 0.01


class Density(NamedTuple):
    log_density: Tensor
    """(rows,). It is only reported, so it has no gradient."""
    score: Tensor
    """(rows, latents)."""

    def plus(self, network: MLP, z: Tensor, weights: Tensor) -> "Density":
        """Add weights . network(z), for a network with one hidden layer."""
        (first, first_bias), (second, second_bias) = network.layers()
        before, per_unit = torch.addmm(first_bias, z, first), weights @ second.T
        if network.smooth:
            gate = before.sigmoid()
            slope = gate * (1 + before * (1 - gate))
        else:
            gate = slope = (before > 0).to(before.dtype)
        with torch.no_grad():
            value = (before * gate * per_unit).sum(-1) + weights @ second_bias[0]
        return Density(self.log_density + value, torch.addmm(self.score, slope * per_unit, first.T))


class Prior(nn.Module):
    """`standard`, the VAE's N(0, I): nothing depends on (y, u)."""

    def __init__(
        self, latents: int, context: int, generator: torch.Generator, smooth: bool
    ) -> None:
        super().__init__()

    def forward(self, z: Tensor, context: Tensor) -> Density:
        return Density(-0.5 * z.square().sum(-1), -z)


class FactorizedPrior(Prior):
    """The iVAE's: T(z) = [z, z^2], so the latents are independent Gaussians given (y, u)."""

    def __init__(
        self, latents: int, context: int, generator: torch.Generator, smooth: bool
    ) -> None:
        super().__init__(latents, context, generator, smooth)
        self.gaussian_lambda = MLP([context, HIDDEN, 2 * latents], generator, zero_output=True)

    def forward(self, z: Tensor, context: Tensor) -> Density:
        linear, log_precision = self.gaussian_lambda(context).chunk(2, -1)
        score = torch.addcmul(linear, log_precision.exp(), z, value=-1)
        with torch.no_grad():
            return Density(0.5 * (z * (linear + score)).sum(-1), score)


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

    def forward(self, z: Tensor, context: Tensor) -> Density:
        return super().forward(z, context).plus(self.statistics, z, self.network_lambda(context))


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

    def forward(self, z: Tensor, context: Tensor) -> Density:
        (log_density, score), pairs = super().forward(z, context), self.pairs.triu(1)
        pull = z @ (pairs + pairs.T)
        paired = Density(log_density + 0.5 * (pull.detach() * z).sum(-1), score + pull)
        return paired.plus(self.coupling, z, z.new_full((len(z), 1), FAINT))


class CustomPrior(Prior):
    """A user's module, from z and the context to the log-density. Autograd gives its score."""

    def __init__(self, path: str, latents: int, context: int, generator: torch.Generator) -> None:
        super().__init__(latents, context, generator, smooth=False)
        factory = import_object(path)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(generator.initial_seed())
            try:
                self.module: nn.Module = factory(latents, context)
                is_module = isinstance(self.module, nn.Module)
                found = self.module(torch.zeros(3, latents), torch.zeros(3, context))
                fits = is_module and found.shape == (3,)
            except Exception as error:
                raise InputError(f"Cannot use the prior {path!r}: {one_line(error)}.") from error
        if not fits:
            raise InputError(
                f"The prior {path!r} must be a torch.nn.Module that gives one number for each row."
            )

    def forward(self, z: Tensor, context: Tensor) -> Density:
        z = z.detach().requires_grad_()
        log_density = self.module(z, context)
        (score,) = torch.autograd.grad(log_density.sum(), z, create_graph=True)
        return Density(log_density.detach(), score)


PRIORS: dict[str, type[Prior]] = {
    "standard": Prior,
    "factorized": FactorizedPrior,
    "nonfactorized": NonFactorizedPrior,
    "shared": SharedPrior,
}
