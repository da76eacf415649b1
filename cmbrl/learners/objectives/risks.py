"""Objectives that are functions of the domains' risks."""

import torch
from torch import Tensor

from cmbrl.learners.objectives.objective import Batch, Objective, Setting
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
    """The mean risk plus a penalty. Its weight is 1 in the warm-up, after which Adam is reset."""

    warms_up = True
    _resets_optimizer = True
    _scores_checkpoints = True  # With the penalty: the plain loss rises as a shortcut is unlearnt.

    def penalty(self, output: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        output = network(batch.x)
        full = self.setting.weight
        weight = min(full, 1) + max(full - 1, 0) * (batch.step > self.setting.warm_up)
        return batch.risks(output).mean(1) + weight * self.penalty(output, batch)


class VREx(_Penalised):
    """Krueger et al. (2021): the variance of the risks."""

    default_weight = 10.0

    def penalty(self, output: Tensor, batch: Batch) -> Tensor:
        return batch.risks(output).var(1, correction=0)


class IRM(_Penalised):
    """Arjovsky et al. (2019): no domain's risk should fall if the outputs are scaled."""

    default_weight = 100.0
    full_batch = False
    """Whether to square the batch's gradient. That is biased for a sample, so by default those of
    its two halves are multiplied. Scoring always squares, since a product can be negative."""

    def penalty(self, output: Tensor, batch: Batch) -> Tensor:
        if batch.y.is_floating_point():
            slopes = 2 * (output[..., 0] - batch.y) * output[..., 0]
        else:
            own = output.gather(2, batch.y[..., None])[..., 0]
            slopes = (output.softmax(2) * output).sum(2) - own
        # Those are the gradients of each row's loss in a factor on its output.
        slopes = batch.by_domain(slopes)
        whole = self.full_batch or not output.requires_grad
        halves = (slopes, slopes) if whole else slopes.chunk(2, 2)
        return (halves[0].mean(2) * halves[1].mean(2)).mean(1)
