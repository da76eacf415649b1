"""Methods that predict a row from itself and from the other rows of its batch."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from cmbrl.learners.base import Ensemble
from cmbrl.learners.objectives.objective import Batch, Objective, Setting
from cmbrl.nn.mlp import MLP
from cmbrl.nn.training import CHUNK_ROWS
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

CONTEXT = 32


@dataclass(frozen=True)
class InContext(Ensemble):
    """Perceptrons that read each row beside the mean embedding of all the rows that they get."""

    reads_batch: ClassVar = True
    embedding: MLP
    network: MLP

    def outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        embedding, network = self.embedding.cpu(), self.network.cpu()
        parts = z.split(CHUNK_ROWS)

        def of_member(member: int) -> Tensor:
            context = torch.cat([embedding(part, member) for part in parts]).mean(0)
            return torch.cat([network(beside(part, context), member) for part in parts])

        members = range(network.members) if fold is None else [fold]
        return torch.stack([of_member(member) for member in members]).mean(0)


def beside(x: Tensor, context: Tensor) -> Tensor:
    """Append the same context to each of the rows."""
    return torch.cat([x, context.unsqueeze(-2).expand(*x.shape[:-1], -1)], -1)


class _WithEmbedding(MLP):
    def __init__(self, start: MLP, seed: int) -> None:
        generator = torch_generator(seed, "context")
        inputs, hidden, *_, outputs = start.sizes
        sizes = [inputs + CONTEXT, hidden, hidden, outputs]
        super().__init__(sizes, generator, members=start.members, zero_output=True)
        self.embedding = MLP([inputs, hidden, CONTEXT], generator, members=start.members)


class ARM(Objective):
    """Zhang et al. (2021), as ARM-CML: a second network learns to summarise the batch."""

    learns_embedding = True
    _scores_checkpoints = True

    @classmethod
    def _network(cls, start: MLP, setting: Setting) -> MLP:
        network = _WithEmbedding(start, setting.seed)
        network.embedding.requires_grad_(cls.learns_embedding)
        return network

    def context(self, network: MLP, batch: Batch) -> Tensor:
        """Compute each domain's mean embedding, of shape (members, domains, context)."""
        return batch.by_domain(network.get_submodule("embedding")(batch.x)).mean(2)

    def forward(self, network: MLP, batch: Batch) -> Tensor:
        inputs = beside(batch.by_domain(batch.x), self.context(network, batch))
        return batch.risks(network(inputs.flatten(1, 2))).mean(1)

    def _stored(self, network: MLP, rows: Rows) -> Ensemble:
        assert isinstance(network, _WithEmbedding)
        return InContext(network.embedding, MLP.of_layers(network.layers()))


class MTL(ARM):
    """Blanchard et al. (2021): the context is a kernel mean of the domain, by random features.

    In training it is a running mean, which keeps the share `weight` of its past at each step.
    """

    default_weight = 0.99
    learns_embedding = False
    totals: Tensor
    counts: Tensor

    def __init__(self, network: MLP, setting: Setting) -> None:
        super().__init__(network, setting)
        self.register_buffer("totals", torch.zeros(network.members, setting.domains, CONTEXT))
        self.register_buffer("counts", torch.zeros(1, setting.domains, 1))

    def context(self, network: MLP, batch: Batch) -> Tensor:
        means = super().context(network, batch)
        kept = min(self.setting.weight, 1)
        if not network.training:
            return means
        self.totals.mul_(kept).index_add_(1, batch.domains, means)
        self.counts.mul_(kept).index_add_(1, batch.domains, torch.ones_like(means[:1, :, :1]))
        return self.totals[:, batch.domains] / self.counts[:, batch.domains]
