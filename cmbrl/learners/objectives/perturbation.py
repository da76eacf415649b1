"""Objectives that score the predictor on changed inputs, weights or features."""

import torch
from torch import Tensor

from cmbrl.learners.objectives.objective import Batch, Objective, Setting
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.utils.runtime import numpy_generator, torch_generator

MIXUP_SHARES = 8_192
ADAM_EPSILON = 1e-8
STYLE_EPSILON = 1e-5
MUTED_ROWS = 1 / 3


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
