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
from cmbrl.inputs.images.transformer import ImageTransformer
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
        self.from_library = spec.library != "module"
        if self.from_library:
            self.to(memory_format=torch.channels_last)

    @property
    def size(self) -> Size:
        return self.spec.side, self.spec.side

    @cached_property
    def features(self) -> int:
        """Count them on a blank image, which also shows whether the network can read one."""
        blank = next(self.parameters(), torch.empty(0)).new_zeros(2, 3, *self.size)
        try:
            with torch.no_grad():
                return self.forward(blank).shape[1]
        except Exception as error:
            raise InputError(
                f"The backbone {self.spec.name} cannot read images of {self.spec.side} pixels a "
                f"side: {one_line(error)}."
            ) from None

    def forward(self, images: Tensor) -> Tensor:
        """Map (rows, 3, side, side), from 0 to 1, to (rows, features)."""
        mean, std = images.new_tensor([self.spec.mean, self.spec.std])[..., None, None]
        layout = torch.channels_last if self.from_library else torch.contiguous_format
        inputs = ((images - mean) / std).contiguous(memory_format=layout)
        # On a CPU, gradients in bfloat16 differ from run to run.
        trains_on_cpu = images.is_cpu and any(weight.requires_grad for weight in self.parameters())
        halved = self.from_library and fast_bfloat16(images.device) and not trains_on_cpu
        with torch.autocast(images.device.type, torch.bfloat16, halved):
            features: Tensor = self.network(inputs)
        return features.flatten(1).float()

    def fingerprint(self, device: torch.device) -> str | None:
        """Hash the weights, the preprocessing and the precision, for the cache.

        None for a user's module, whose code may change under the same weights.
        """
        if not self.from_library:
            return None
        settings = {**asdict(self.spec), "name": None, "bfloat16": fast_bfloat16(device)}
        if isinstance(self.network, ImageTransformer):
            settings["config"] = self.network.model.config.to_json_string()
        return networks.fingerprint(self.network, settings)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tensors = None
        if isinstance(self.network, ImageTransformer):
            networks.save_pretrained(self.network.model, folder / "backbone")
        elif self.spec.library == "module":
            tensors = networks.save_module(self.network, folder / "backbone.skops")
        else:
            tensors = networks.unshared(self.network.state_dict())
        write_record(folder, "backbone", asdict(self.spec), tensors)

    @classmethod
    def load(cls, folder: Path, trust: Trust) -> Self:
        fields, weights = read_record(folder, "backbone")
        spec = BackboneSpec(**fields)
        if spec.library == "transformers":
            return cls(
                spec, ImageTransformer.stored(folder / "backbone", spec.name, spec.arguments)
            )
        if spec.library == "module":
            return cls(spec, networks.load_module(folder / "backbone.skops", weights, trust))
        network = empty_network(spec.architecture, spec.arguments)
        network.load_state_dict(weights)
        return cls(spec, network)


def empty_network(architecture: str, arguments: Mapping[str, Any]) -> nn.Module:
    """Build a timm model without its classifier."""
    import timm  # Takes seconds, which a user with a table should not wait for.

    # A file's arguments must not make timm download weights, or unpickle a checkpoint.
    fixed = {"num_classes": 0, "pretrained": False, "checkpoint_path": None}
    with torch.random.fork_rng(devices=[]):
        return timm.create_model(architecture, **{**arguments, **fixed})
