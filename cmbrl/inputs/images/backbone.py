"""The backbone of images: a network of timm or transformers, or a user's own module.

Both libraries take seconds to import, so they are imported where they are used.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cmbrl.errors import InputError
from cmbrl.inputs import hub
from cmbrl.inputs.backbone import BATCH_SIZE, Backbone, Weights
from cmbrl.inputs.images.decode import ImageLoader, Size
from cmbrl.utils.plugins import one_line
from cmbrl.utils.progress import progress
from cmbrl.utils.runtime import fast_bfloat16


@dataclass(frozen=True)
class BackboneSpec:
    name: str
    architecture: str
    """timm's name for it."""
    arguments: dict[str, Any]
    """Those of `timm.create_model`, or of `PooledTransformer`."""
    side: int
    mean: list[float]
    std: list[float]
    library: Literal["timm", "transformers", "module"] = "timm"


class ImageBackbone(Backbone):
    """Maps images of shape (rows, 3, side, side), from 0 to 1, to (rows, features)."""

    record = "backbone"
    spec_class = BackboneSpec

    def __init__(self, spec: BackboneSpec, network: nn.Module) -> None:
        super().__init__(spec, network)
        # A user's code may rely on the usual layout and precision of its tensors.
        self.from_library = spec.library != "module"
        if self.from_library:
            self.to(memory_format=torch.channels_last)

    @property
    def size(self) -> Size:
        return self.spec.side, self.spec.side

    @cached_property
    def features(self) -> int:
        """Their number, counted on a blank image. That also shows whether the network works."""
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
        mean, std = images.new_tensor([self.spec.mean, self.spec.std])[..., None, None]
        layout = torch.channels_last if self.from_library else torch.contiguous_format
        inputs = ((images - mean) / std).contiguous(memory_format=layout)
        # On a CPU, gradients in bfloat16 differ from run to run.
        trains_on_cpu = images.is_cpu and any(weight.requires_grad for weight in self.parameters())
        in_bfloat16 = self.from_library and fast_bfloat16(images.device) and not trains_on_cpu
        with torch.autocast(images.device.type, torch.bfloat16, in_bfloat16):
            features: Tensor = self.network(inputs)
        return features.flatten(1).float()

    @torch.no_grad()
    def embed(self, loader: ImageLoader, device: torch.device, persist: bool = True) -> Tensor:
        """Compute each file's features, or take them from the cache. An unreadable one gets 0."""

        def compute(missing: list[int]) -> Iterator[dict[int, Tensor]]:
            for rows, images in loader.batches(missing, self.size, BATCH_SIZE[device.type]):
                yield dict(zip(rows, self(images.to(device)).cpu(), strict=True))

        self.to(device)
        settings = repr((fast_bfloat16(device), loader.tiff_tags)).encode()
        keys = {}
        for row in progress(range(len(loader.paths)), "Looking up features", "image"):
            if (content := loader.content(row)) is not None:
                keys[row] = settings + hashlib.sha256(content).digest()
        values = torch.zeros(len(loader.paths), self.features)
        for row, vector in self.cached(keys, compute, persist):
            values[row] = vector
        return values

    def save_network(self, folder: Path) -> Weights:
        if self.spec.library == "timm":
            return hub.unshared(self.network.state_dict())
        hub.save_pretrained(self.network.model, folder)
        return {}

    @staticmethod
    def load_network(spec: BackboneSpec, folder: Path, weights: Weights) -> nn.Module:
        if spec.library == "timm":
            network = empty_network(spec.architecture, spec.arguments)
            network.load_state_dict(weights)
            return network
        from transformers import AutoModel

        return PooledTransformer(hub.load_pretrained(AutoModel, folder)[0], **spec.arguments)


def empty_network(architecture: str, arguments: Mapping[str, Any]) -> nn.Module:
    """Build a timm model with random weights, and without its classifier."""
    import timm

    # A file's arguments must not make timm download weights, or unpickle a checkpoint.
    fixed = {"num_classes": 0, "pretrained": False, "checkpoint_path": None}
    with torch.random.fork_rng(devices=[]):
        return timm.create_model(architecture, **{**arguments, **fixed})


class PooledTransformer(nn.Module):
    """An image model of transformers that returns one vector for each image.

    With `pooled` that is the model's pooled output, if it has one. Otherwise it is the
    `class_token`, or the mean over the patches. `bgr` reverses the channels first.
    """

    def __init__(self, model: Any, pooled: bool, class_token: bool, bgr: bool = False) -> None:
        super().__init__()
        self.model = model
        self.pooled = pooled
        self.class_token = class_token
        self.bgr = bgr

    def forward(self, images: Tensor) -> Tensor:
        options = {}
        if self.model.config.model_type == "vit_mae" and not self.model.config.mask_ratio:
            # It sorts its patches by this noise, which it would otherwise draw at random.
            order = torch.arange(self.model.embeddings.patch_embeddings.num_patches)
            options["noise"] = order.to(images.device).expand(len(images), -1)
        output = self.model(images.flip(1) if self.bgr else images, **options)
        if self.pooled and output.get("pooler_output") is not None:
            return output.pooler_output
        last: Tensor = output.last_hidden_state
        if last.ndim == 4:
            return last.mean((2, 3))
        return last[:, 0] if self.class_token else last.mean(1)
