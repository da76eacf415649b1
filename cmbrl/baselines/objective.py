"""What an objective is given, and what the objectives have in common."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.nn.mlp import MLP


class Batch(NamedTuple):
    x: Tensor
    """(members, domains * rows, inputs): equally many rows of each domain, one after another."""
    y: Tensor
    domains: Tensor
    """Which domains those are."""
    step: int
    stream: torch.Generator

    def by_domain(self, values: Tensor) -> Tensor:
        """(members, domains * rows, ...) as (members, domains, rows, ...)."""
        return values.unflatten(1, (len(self.domains), -1))

    def risks(self, output: Tensor) -> Tensor:
        """(members, domains): the mean loss in each domain."""
        return self.by_domain(prediction_loss(output, self.y)).mean(2)


class Setting(NamedTuple):
    weight: float
    warm_up: int
    domains: int
    seed: int


class Objective(nn.Module):
    """Maps a batch to a loss for each member of the ensemble."""

    default_weight: ClassVar[float] = 1.0
    """DomainBed's default for the method's main hyperparameter."""
    warms_up: ClassVar[bool] = False

    def __init__(self, network: MLP, setting: Setting) -> None:
        super().__init__()
        self.setting = setting

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        raise NotImplementedError
