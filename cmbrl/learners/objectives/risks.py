"""Objectives that are functions of the domains' risks."""

import torch
from torch import Tensor

from cmbrl.learners.objectives.objective import Batch, Objective, Setting
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP


class MinMax(Objective):
    """Robust min-max: the risk of the worst domain."""

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        return batch.risks(network(batch.x)).amax(1)


class GroupDRO(Objective):
    """Sagawa et al. (2020): a domain's share grows with its risk, at the rate `weight`."""

    default_weight = 0.01
    log_shares: Tensor

    def __init__(self, network: MLP, setting: Setting) -> None:
        super().__init__(network, setting)
        self.register_buffer("log_shares", torch.zeros(network.members, setting.domains))

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        risks = batch.risks(network(batch.x))
        # Centred, so that a domain gains nothing from merely being drawn into the batch.
        gain = (risks - risks.mean(1, keepdim=True)).detach()
        self.log_shares.index_add_(1, batch.domains, gain, alpha=self.setting.weight)
        return (self.log_shares[:, batch.domains].softmax(1) * risks).sum(1)


class _Penalised(Objective):
    """The penalty's weight is 1 during the warm-up. After it the loss is divided by the weight,
    so that Adam's moments stay in scale."""

    warms_up = True

    def penalty(self, output: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def weight_at(self, step: int) -> float:
        weight = self.setting.weight
        return weight if step > self.setting.warm_up else min(weight, 1)

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        output, weight = network(batch.x), self.weight_at(batch.step)
        return (batch.risks(output).mean(1) + weight * self.penalty(output, batch)) / max(weight, 1)


class VREx(_Penalised):
    """Krueger et al. (2021): the variance of the risks."""

    default_weight = 10.0

    def penalty(self, output: Tensor, batch: Batch) -> Tensor:
        return batch.risks(output).var(1, correction=0)


class IRM(_Penalised):
    """Arjovsky et al. (2019): no domain's risk should fall if the outputs are scaled."""

    default_weight = 100.0
    full_batch = False
    """A sample's squared gradient is biased, so the gradients of its two halves are multiplied."""

    def penalty(self, output: Tensor, batch: Batch) -> Tensor:
        scale = torch.ones_like(output[..., :1], requires_grad=True)
        loss = prediction_loss(output * scale, batch.y).sum()
        gradients = batch.by_domain(torch.autograd.grad(loss, scale, create_graph=True)[0][..., 0])
        halves = (gradients, gradients) if self.full_batch else gradients.chunk(2, 2)
        return (halves[0].mean(2) * halves[1].mean(2)).mean(1)
