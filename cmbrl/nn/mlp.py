"""A multilayer perceptron, alone or as an ensemble that trains in one batched product."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import relu, silu

from cmbrl.storage.records import Json, Trust
from cmbrl.utils.runtime import mixed_precision


class MLP(nn.Module):
    """Dense layers with ReLU between them, drawn from `generator` and not the global seed.

    With `members`, each weight has a leading axis of that length, and the network maps
    (members, rows, inputs) to (members, rows, outputs). `zero_output` starts it at f(x) = 0.
    `smooth` uses SiLU in place of ReLU.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        generator: torch.Generator,
        *,
        members: int | None = None,
        zero_output: bool = False,
        smooth: bool = False,
    ) -> None:
        super().__init__()
        self.smooth = smooth
        lead = () if members is None else (members,)
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for layer, (inputs, outputs) in enumerate(pairwise(sizes), start=2):
            bound = 0.0 if zero_output and layer == len(sizes) else max(inputs, 1) ** -0.5
            for store, rows in ((self.weights, inputs), (self.biases, 1)):
                draw = torch.empty(*lead, rows, outputs)
                store.append(draw.uniform_(-bound, bound, generator=generator))

    @staticmethod
    def of_layers(layers: Iterable[tuple[Tensor, Tensor]]) -> "MLP":
        """Build a fixed ReLU network from each layer's weight and bias."""
        network = MLP([], torch.Generator())
        for weight, bias in layers:
            network.weights.append(weight.detach().contiguous())
            network.biases.append(bias.detach().contiguous())
        return network.requires_grad_(False)

    def pack(self, stem: Path) -> tuple[Json, dict[str, Tensor]]:
        return {}, self.state_dict()

    @staticmethod
    def unpack(stem: Path, fields: Json, tensors: Mapping[str, Tensor], trust: Trust) -> "MLP":
        numbers = range(len(tensors) // 2)
        return MLP.of_layers((tensors[f"weights.{i}"], tensors[f"biases.{i}"]) for i in numbers)

    @property
    def sizes(self) -> list[int]:
        """The numbers of inputs, of each layer's hidden units, and of outputs."""
        return [self.weights[0].shape[-2], *(weight.shape[-1] for weight in self.weights)]

    @property
    def members(self) -> int:
        return len(self.weights[0])

    def forward(self, x: Tensor, member: int | None = None) -> Tensor:
        """Compute the outputs. With `member`, that one network maps (rows, inputs) alone."""
        return self.head(self.features(x, member), member)

    def features(self, x: Tensor, member: int | None = None) -> Tensor:
        """Compute the last hidden layer. On a GPU only the hidden layers run in bfloat16."""
        with mixed_precision(x.device):
            for weight, bias in self.layers()[:-1]:
                x = _affine(x, weight, bias, member)
                x = silu(x) if self.smooth else relu(x, inplace=True)
        return x.float()

    def head(self, features: Tensor, member: int | None = None) -> Tensor:
        """Apply the output layer."""
        return _affine(features, *self.layers()[-1], member)

    def after_first_layer(self, first_layer: Tensor, member: int) -> Tensor:
        """Apply one member's second and third layers, in float32. This overwrites its argument."""
        _, second, (weight, bias) = self.layers()
        hidden = _affine(first_layer.relu_(), *second, member).relu_()
        # With few outputs, the transposed product is several times as fast on a CPU.
        return torch.addmm(bias[member].T, weight[member].T.contiguous(), hidden.T).T

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        """List each layer's weight and bias."""
        weights, biases = self.weights, self.biases  # Indexing these takes five times as long.
        names = map(str, range(len(weights)))
        return [(getattr(weights, name), getattr(biases, name)) for name in names]


def _affine(x: Tensor, weight: Tensor, bias: Tensor, member: int | None) -> Tensor:
    if member is not None:
        weight, bias = weight[member], bias[member]
    return (torch.addmm if weight.ndim == 2 else torch.baddbmm)(bias, x, weight)
