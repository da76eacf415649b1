"""A pretrained network that maps images to features, and all it takes to build it again."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from cmbrl.images.decode import Size
from cmbrl.runtime import fast_bfloat16
from cmbrl.storage import read_record, write_record

DECODING_VERSION = 1
"""Raise it when `decode` gives other pixels, so that cached features are not reused."""


@dataclass(frozen=True)
class BackboneSpec:
    name: str
    architecture: str
    """As timm names it."""
    arguments: dict[str, Any]
    side: int
    mean: list[float]
    std: list[float]


class Backbone(nn.Module):
    def __init__(self, spec: BackboneSpec, network: nn.Module) -> None:
        super().__init__()
        self.spec, self.network = spec, network
        self.eval().requires_grad_(False).to(memory_format=torch.channels_last)

    @property
    def size(self) -> Size:
        return self.spec.side, self.spec.side

    @cached_property
    def features(self) -> int:
        with torch.no_grad():
            blank = next(self.parameters()).new_zeros(1, 3, *self.size)
            return self.forward(blank).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        """(rows, 3, side, side) from 0 to 1, to (rows, features)."""
        mean, std = images.new_tensor([self.spec.mean, self.spec.std])[..., None, None]
        inputs = ((images - mean) / std).contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, fast_bfloat16(images.device)):
            features: Tensor = self.network(inputs)
        return features.flatten(1).float()

    def fingerprint(self, device: torch.device) -> str:
        """Covers the weights, the preprocessing and the precision, and not the name."""
        settings = {**asdict(self.spec), "name": None, "decoding": DECODING_VERSION}
        settings["bfloat16"] = fast_bfloat16(device)
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for weights in self.network.state_dict().values():
            digest.update(weights.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        write_record(folder, "backbone", asdict(self.spec), self.network.state_dict())

    @classmethod
    def load(cls, folder: Path) -> Self:
        fields, weights = read_record(folder, "backbone")
        spec = BackboneSpec(**fields)
        network = empty_network(spec.architecture, spec.arguments)
        network.load_state_dict(weights)
        return cls(spec, network)


def empty_network(architecture: str, arguments: Mapping[str, Any]) -> nn.Module:
    """A timm model without its classifier."""
    import timm  # Takes seconds, which a user with a table should not wait for.

    with torch.random.fork_rng(devices=[]):
        return timm.create_model(architecture, **{**arguments, "num_classes": 0})
