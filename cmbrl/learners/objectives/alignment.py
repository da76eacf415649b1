"""Objectives that make the last hidden layer look alike in all domains."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cmbrl.learners.objectives.objective import Batch, Objective, Setting
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.runtime import torch_generator

KERNEL_RATES = (0.001, 0.01, 0.1, 1, 10, 100, 1_000)
MIN_EXPONENT = -30.0
"""Below it a kernel is as good as zero, and denormal numbers are slow."""


class _Aligned(Objective):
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
        norms, count = features.square().sum(2, keepdim=True), len(batch.domains)
        squared = (norms + norms.mT - 2 * features @ features.mT).clamp(min=0)
        kernels = [(-rate * squared).clamp(min=MIN_EXPONENT).exp() for rate in KERNEL_RATES]
        blocks = batch.by_domain(torch.stack(kernels).sum(0)).unflatten(3, (count, -1)).mean((2, 4))
        within = blocks.diagonal(dim1=1, dim2=2).sum(1)
        return 2 * (count * within - blocks.sum((1, 2))) / (count * (count - 1))


class DANN(_Aligned):
    """Ganin et al. (2016): an adversary names the domain, and its gradient is reversed."""

    conditional = False

    def __init__(self, network: MLP, setting: Setting) -> None:
        super().__init__(network, setting)
        _, hidden, self.outputs = network.weights[-1].shape
        sizes = [hidden + self.outputs * self.conditional, hidden, setting.domains]
        self.adversary = MLP(
            sizes, torch_generator(setting.seed, "adversary"), members=network.members
        )

    def distance(self, features: Tensor, batch: Batch) -> Tensor:
        reversed_ = 2 * features.detach() - features
        rows = features.shape[1] // len(batch.domains)
        domain = batch.domains.repeat_interleave(rows).expand_as(batch.y)
        if not self.conditional:
            return prediction_loss(self.adversary(reversed_), domain).mean(1)
        if batch.y.is_floating_point():
            label, shares = batch.y[..., None], torch.ones_like(batch.y)
        else:
            label = one_hot(batch.y, self.outputs).float()
            shares = 1 / label.sum(1).gather(1, batch.y)
        losses = prediction_loss(self.adversary(torch.cat([reversed_, label], 2)), domain)
        return (losses * shares).sum(1) / shares.sum(1)


class CDANN(DANN):
    """Li et al. (2018): the adversary also sees the label, and all classes count alike."""

    conditional = True
