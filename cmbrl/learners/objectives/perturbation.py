"""Objectives that score the predictor on changed inputs, weights or features."""

import torch
from torch import Tensor

from cmbrl.learners.objectives.objective import Batch, Objective
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP
from cmbrl.runtime import numpy_generator

INNER_RATE = 0.1
MUTED_ROWS = 1 / 3


class Mixup(Objective):
    """Yan et al. (2020): blends of rows from two domains, in a share from Beta(weight, weight)."""

    default_weight = 0.2

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        alpha = max(self.setting.weight, 1e-9)
        share = numpy_generator(self.setting.seed, "mixup", batch.step).beta(alpha, alpha)
        shift = batch.y.shape[1] // max(len(batch.domains), 2)
        output = network(batch.x.roll(shift, 1).lerp(batch.x, share))
        own, other = (prediction_loss(output, y) for y in (batch.y, batch.y.roll(shift, 1)))
        return other.lerp(own, share).mean(1)


class MLDG(Objective):
    """Li et al. (2018), to first order: a step on all domains but one should help in that one."""

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        # The domains come in random order, so the last one is a random one.
        sizes = [len(batch.y[0]) // max(len(batch.domains), 2)]
        sizes.insert(0, len(batch.y[0]) - sizes[0])
        (x, x_test), (y, y_test) = batch.x.split(sizes, 1), batch.y.split(sizes, 1)
        risk = prediction_loss(network(x), y).mean(1)
        weights = dict(network.named_parameters())
        gradients = torch.autograd.grad(risk.sum(), list(weights.values()), retain_graph=True)
        stepped = {
            name: weight.sub(gradient, alpha=INNER_RATE)
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }
        output = torch.func.functional_call(network, stepped, x_test)
        return risk + self.setting.weight * prediction_loss(output, y_test).mean(1)


class RSC(Objective):
    """Huang et al. (2020): mute the share `weight` of the features that count most, in the third
    of the rows where that hurts most."""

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
            kept = saliency <= saliency.quantile(max(1 - self.setting.weight, 0), 2, keepdim=True)
            whole, muted = (
                (-prediction_loss(network.head(values), batch.y)).exp()
                for values in (features, features * kept)
            )
            spared = whole - muted < (whole - muted).quantile(1 - MUTED_ROWS, 1, keepdim=True)
        return batch.risks(network.head(features * (kept | spared[..., None]))).mean(1)
