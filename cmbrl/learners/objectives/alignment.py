"""Objectives that make the last hidden layer look alike in all domains."""

import torch
from torch import Tensor

from cmbrl.learners.objectives.objective import Batch, Objective, Setting, Turn
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.utils.runtime import torch_generator

KERNEL_RATES = (0.001, 0.01, 0.1, 1, 10, 100, 1_000)
MIN_EXPONENT = -30.0
"""Below it a kernel is as good as zero, and denormal numbers are slow."""
ADVERSARIAL_BETAS = (0.5, 0.9)


class _Aligned(Objective):
    """The mean risk plus `weight` times a distance between the domains' features."""

    def distance(self, features: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        features = network.features(batch.x)
        risk = batch.risks(network.head(features)).mean(1)
        if len(batch.domains) < 2:
            return risk
        return risk + self.setting.weight * self.distance(features, batch)


class CORAL(_Aligned):
    """Sun and Saenko (2016): squared differences of the domains' means and covariances."""

    def distance(self, features: Tensor, batch: Batch) -> Tensor:
        features = batch.by_domain(features)
        means = features.mean(2, keepdim=True)
        covariances = (features - means).mT @ (features - means) / (features.shape[2] - 1)
        # The mean squared difference of all pairs is twice the variance.
        return 2 * (_spread(means) + _spread(covariances))


def _spread(values: Tensor) -> Tensor:
    squares = (values - values.mean(1, keepdim=True)).square()
    return squares.mean((2, 3)).sum(1) / (values.shape[1] - 1)


class MMD(_Aligned):
    """Li et al. (2018): the maximum mean discrepancy of each pair, with Gaussian kernels."""

    def distance(self, features: Tensor, batch: Batch) -> Tensor:
        norms = features.square().sum(2, keepdim=True)
        count = len(batch.domains)
        squared = (norms + norms.mT - 2 * features @ features.mT).clamp(min=0)
        kernels = [(-rate * squared).clamp(min=MIN_EXPONENT).exp() for rate in KERNEL_RATES]
        blocks = batch.by_domain(torch.stack(kernels).sum(0)).unflatten(3, (count, -1)).mean((2, 4))
        within = blocks.diagonal(dim1=1, dim2=2).sum(1)
        return 2 * (count * within - blocks.sum((1, 2))) / (count * (count - 1))


class DANN(_Aligned):
    """Ganin et al. (2016): an adversary learns to name the domain, and the network to foil it."""

    conditional = False

    def __init__(self, network: MLP, setting: Setting) -> None:
        super().__init__(network, setting)
        *_, hidden, self.outputs = network.sizes
        sizes = [hidden + self.outputs if self.conditional else hidden, hidden, setting.domains]
        self.adversary = MLP(
            sizes, torch_generator(setting.seed, "adversary"), members=network.members
        )

    def distance(self, features: Tensor, batch: Batch) -> Tensor:
        return -self.adversary_loss(features, batch)

    def adversary_loss(self, features: Tensor, batch: Batch) -> Tensor:
        domain = batch.domains[:, None].expand_as(batch.by_domain(batch.y)).flatten(1)
        if not self.conditional:
            return prediction_loss(self.adversary(features), domain).mean(1)
        label = batch.targets(self.outputs)
        shares = torch.ones_like(batch.y)
        if not batch.y.is_floating_point():
            shares = 1 / label.sum(1).gather(1, batch.y)
        losses = prediction_loss(self.adversary(torch.cat([features, label], 2)), domain)
        return (losses * shares).sum(1) / shares.sum(1)

    def _turns(self, network: MLP) -> list[Turn]:
        def name_the_domain(network: MLP, batch: Batch) -> Tensor:
            return self.adversary_loss(network.features(batch.x).detach(), batch)

        return [
            Turn(list(self.parameters()), name_the_domain, betas=ADVERSARIAL_BETAS),
            Turn(list(network.parameters()), self, betas=ADVERSARIAL_BETAS),
        ]


class CDANN(DANN):
    """Li et al. (2018): the adversary also sees the label, and all classes count alike."""

    conditional = True
