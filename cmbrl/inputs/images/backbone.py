"""A pretrained network that maps images to features, and all it takes to build it again."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from cmbrl.errors import InputError
from cmbrl.inputs import networks
from cmbrl.inputs.images.decode import DECODING, Size
from cmbrl.storage.records import Trust, read_record, write_record
from cmbrl.utils.plugins import one_line
from cmbrl.utils.runtime import fast_bfloat16


@dataclass(frozen=True)
class BackboneSpec:
    name: str
    architecture: str
    """As timm names it."""
    arguments: dict[str, Any]
    side: int
    mean: list[float]
    std: list[float]
    library: Literal["timm", "transformers", "module"] = "timm"
    """What builds the network. A `module` is the user's own."""
    decoding: int = DECODING


class Backbone(nn.Module):
    def __init__(self, spec: BackboneSpec, network: nn.Module) -> None:
        super().__init__()
        self.spec, self.network = spec, network
        self.eval().requires_grad_(False)
        # A user's code may rely on the usual layout and precision of its tensors.
        self.tuned = spec.library != "module"
        if self.tuned:
            self.to(memory_format=torch.channels_last)

    @property
    def size(self) -> Size:
        return self.spec.side, self.spec.side

    @cached_property
    def features(self) -> int:
        with torch.no_grad():
            blank = next(self.parameters(), torch.empty(0)).new_zeros(2, 3, *self.size)
            return self.forward(blank).shape[1]

    def checked(self) -> Self:
        """Try the network once, so that a mismatch gets a clear error."""
        try:
            assert self.features
        except Exception as error:
            raise InputError(
                f"The backbone {self.spec.name} cannot read images of {self.spec.side} pixels a "
                f"side, which images.side sets: {one_line(error)}."
            ) from None
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Map (rows, 3, side, side), from 0 to 1, to (rows, features)."""
        mean, std = images.new_tensor([self.spec.mean, self.spec.std])[..., None, None]
        layout = torch.channels_last if self.tuned else torch.contiguous_format
        inputs = ((images - mean) / std).contiguous(memory_format=layout)
        # On a CPU, gradients in bfloat16 differ from run to run.
        trains_on_cpu = images.is_cpu and any(weight.requires_grad for weight in self.parameters())
        halved = self.tuned and fast_bfloat16(images.device) and not trains_on_cpu
        with torch.autocast(images.device.type, torch.bfloat16, halved):
            output = self.network(inputs)
        features: Tensor = self._pool(output) if self.spec.library == "transformers" else output
        return features.flatten(1).float()

    def _pool(self, output: Any) -> Tensor:
        """Take a transformers model's pooled output, or else its class token or its mean."""
        if self.spec.arguments["pooled"] and output.get("pooler_output") is not None:
            return output.pooler_output
        last: Tensor = output.last_hidden_state
        return last[:, 0] if last.ndim == 3 else last.mean((2, 3))

    def fingerprint(self, device: torch.device) -> str | None:
        """Hash the weights, the preprocessing and the precision, for the cache.

        None for a user's module, whose code may change under the same weights.
        """
        if not self.tuned:
            return None
        settings = {**asdict(self.spec), "name": None, "bfloat16": fast_bfloat16(device)}
        return networks.fingerprint(self.network, settings)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tensors = None
        if self.spec.library == "transformers":
            networks.save_transformer(self.network, folder / "backbone")
        elif self.spec.library == "module":
            tensors = networks.save_module(self.network, folder / "backbone.skops")
        else:
            tensors = self.network.state_dict()
        write_record(folder, "backbone", asdict(self.spec), tensors)

    @classmethod
    def load(cls, folder: Path, trust: Trust) -> Self:
        fields, weights = read_record(folder, "backbone")
        spec = BackboneSpec(**{"decoding": 1, **fields})
        if spec.library == "transformers":
            return cls(spec, networks.load_transformer(folder / "backbone", spec.name)[0])
        if spec.library == "module":
            return cls(spec, networks.load_module(folder / "backbone.skops", weights, trust))
        network = empty_network(spec.architecture, spec.arguments)
        network.load_state_dict(weights)
        return cls(spec, network)


def empty_network(architecture: str, arguments: Mapping[str, Any]) -> nn.Module:
    """Build a timm model without its classifier."""
    import timm  # Takes seconds, which a user with a table should not wait for.

    with torch.random.fork_rng(devices=[]):
        return timm.create_model(architecture, **{**arguments, "num_classes": 0})
