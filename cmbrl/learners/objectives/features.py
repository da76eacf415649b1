"""Objectives that align the domains' features, or that perturb the inputs, weights or features."""

import torch
from torch import Tensor

from cmbrl.learners.objectives.objective import Batch, Objective, Setting, Turn
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.utils.runtime import numpy_generator, torch_generator

KERNEL_RATES = (0.001, 0.01, 0.1, 1, 10, 100, 1_000)
MIN_EXPONENT = -30.0
"""Below it a kernel is as good as zero, and denormal numbers are slow."""
ADVERSARIAL_BETAS = (0.5, 0.9)
MIXUP_SHARES = 8_192
ADAM_EPSILON = 1e-8
STYLE_EPSILON = 1e-5
MUTED_ROWS = 1 / 3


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
        generator = torch_generator(setting.seed, "adversary")
        self.adversary = MLP(sizes, generator, members=network.members)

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


class Mixup(Objective):
    """Yan et al. (2020): blends of rows from two domains, in a share from Beta(weight, weight)."""

    default_weight = 0.2
    shares: Tensor

    def __init__(self, network: MLP, setting: Setting) -> None:
        super().__init__(network, setting)
        alpha = max(setting.weight, 1e-9)
        shares = numpy_generator(setting.seed, "mixup").beta(alpha, alpha, MIXUP_SHARES)
        self.register_buffer("shares", torch.from_numpy(shares).float())

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        share = self.shares.index_select(0, batch.step[None] % MIXUP_SHARES)
        shift = batch.y.shape[1] // max(len(batch.domains), 2)
        output = network(batch.x.roll(shift, 1).lerp(batch.x, share))
        own, other = (prediction_loss(output, y) for y in (batch.y, batch.y.roll(shift, 1)))
        return other.lerp(own, share).mean(1)


class MLDG(Objective):
    """Li et al. (2018), to first order: a step on all domains but one should help in that one."""

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        # The domains come in random order, so the last one is a random one.
        held_out = batch.y.shape[1] // max(len(batch.domains), 2)
        x, x_test = batch.x.tensor_split([-held_out], 1)
        y, y_test = batch.y.tensor_split([-held_out], 1)
        risk = prediction_loss(network(x), y).mean(1)
        weights = dict(network.named_parameters())
        gradients = torch.autograd.grad(risk.sum(), list(weights.values()), retain_graph=True)
        rate = self.setting.learning_rate
        # As in DomainBed, this is the first step of a new Adam.
        stepped = {
            name: weight.addcdiv(gradient, gradient.abs() + ADAM_EPSILON, value=-rate)
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }
        output = torch.func.functional_call(network, stepped, x_test)
        return risk + self.setting.weight * prediction_loss(output, y_test).mean(1)


class RSC(Objective):
    """Huang et al. (2020): mute the features that count most, in the rows where that hurts most.

    It mutes the share `weight` of the features, in a third of the rows.
    """

    default_weight = 1 / 3
    needs_domains = False

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        features = network.features(batch.x)
        with torch.no_grad():
            # The head is linear, so an output's gradient in the features is a column of it.
            head = network.weights[-1].mT
            if batch.y.is_floating_point():
                saliency = head.abs().expand_as(features)
            else:
                saliency = head.gather(1, batch.y[..., None].expand_as(features))
            kept = saliency <= _quantile(saliency, max(1 - self.setting.weight, 0), 2)
            whole, muted = (
                (-prediction_loss(network.head(values), batch.y)).exp()
                for values in (features, features * kept)
            )
            spared = whole - muted < _quantile(whole - muted, 1 - MUTED_ROWS, 1)
        return batch.risks(network.head(features * (kept | spared[..., None]))).mean(1)


def _quantile(values: Tensor, share: float, axis: int) -> Tensor:
    """Take the lower quantile. torch's own function reads the device."""
    return values.sort(axis).values.narrow(axis, int(share * (values.shape[axis] - 1)), 1)


class SagNet(Objective):
    """Nam et al. (2021): predict from a row's content under a blend of its style and another's.

    A second head predicts from the style alone, and the features learn to leave it guessing.
    The style is the mean and the deviation of a row's features.
    """

    default_weight = 0.1
    needs_domains = False

    def __init__(self, network: MLP, setting: Setting) -> None:
        super().__init__(network, setting)
        members, *sizes = network.weights[-1].shape
        self.style_head = MLP(sizes, torch_generator(setting.seed, "style"), members=members)

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        features = network.features(batch.x)
        variance, mean = torch.var_mean(features, 2, keepdim=True)
        content = (features - mean) * (variance + STYLE_EPSILON).rsqrt()
        draws = torch.rand((2, *mean.shape[1:]), generator=batch.generator, device=mean.device)
        other, share = draws[0, :, 0].argsort(), draws[1]
        spread = (variance.lerp(variance[:, other], share) + STYLE_EPSILON).sqrt()
        restyled = content * spread + mean.lerp(mean[:, other], share)
        styled = content[:, other].detach() * (variance + STYLE_EPSILON).sqrt() + mean
        ((weight, bias),) = self.style_head.layers()
        guess = torch.baddbmm(bias.detach(), styled, weight.detach())
        certainty = guess.square() if batch.y.is_floating_point() else -guess.log_softmax(2)
        risks = batch.risks(network.head(restyled)) + batch.risks(self.style_head(styled.detach()))
        return risks.mean(1) + self.setting.weight * certainty.mean((1, 2))
