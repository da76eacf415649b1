"""The backbone of images: a network of timm or transformers, or a user's own module.

Both libraries take seconds to import, and a backbone needs only one of them.
"""

import copy
import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

from cmbrl.errors import InputError, nearest_name
from cmbrl.inputs import hub
from cmbrl.inputs.images.decode import ImageLoader
from cmbrl.utils.plugins import import_path_of, one_line
from cmbrl.utils.progress import progress
from cmbrl.utils.runtime import fast_bfloat16

IMAGENET_SIDE = 224
IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]
SIGLIP_SIDE = 160
"""SigLIP reads this size by default, in half the time that its own 224 pixels take."""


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


class ImageBackbone(hub.Backbone):
    """Maps images of shape (rows, 3, side, side), from 0 to 1, to (rows, features)."""

    record = "backbone"
    spec_class = BackboneSpec

    def __init__(self, spec: BackboneSpec, network: nn.Module) -> None:
        super().__init__(spec, network)
        self.size = spec.side, spec.side
        if self.from_library:  # A user's code may rely on the usual layout and precision.
            self.to(memory_format=torch.channels_last)
        blank = next(self.parameters(), torch.empty(0)).new_zeros(2, 3, *self.size)
        try:
            self.features: int = self(blank).shape[1]
        except Exception as error:
            raise InputError(
                f"The backbone {spec.name} cannot read images of {spec.side} pixels a side: "
                f"{one_line(error)}. images.side sets that size."
            ) from None

    @property
    def is_siglip(self) -> bool:
        return isinstance(self.network, PooledTransformer) and self.network.is_siglip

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
            for rows, images in loader.batches(missing, self.size, hub.BATCH_SIZE[device.type]):
                yield dict(zip(rows, self(images.to(device)).cpu(), strict=True))

        self.to(device)
        settings = repr((fast_bfloat16(device), loader.tiff_tags)).encode()
        keys = {}
        for row in progress(range(len(loader.paths)), "Looking up features", "image"):
            if (content := loader.content(row)) is not None:
                keys[row] = settings + hashlib.sha256(content).digest()
        values = torch.zeros(len(loader.paths), self.features)
        for row, vector in self.cached(keys, compute, persist).items():
            values[row] = vector
        return values

    def save_network(self, folder: Path) -> hub.Weights:
        if self.spec.library == "timm":
            return self.network.state_dict()
        hub.save_pretrained(self.network.model, folder)
        return {}

    @staticmethod
    def load_network(spec: BackboneSpec, folder: Path, weights: hub.Weights) -> nn.Module:
        if spec.library == "timm":
            network = empty_network(spec.architecture, spec.arguments)
            network.load_state_dict(weights)
            return network
        from transformers import AutoModel

        return PooledTransformer(hub.load_pretrained(AutoModel, folder)[0], **spec.arguments)


def load_backbone(given: Any, side: int | None = None) -> ImageBackbone:
    """Load a model of timm or transformers from the hub or a path, or copy a user's module.

    `side` replaces the size of the images that the model was published for. A module's images are
    normalised as for ImageNet, unless it is a model of timm or transformers.
    """
    name = given if isinstance(given, str) else import_path_of(given)
    if hasattr(given, "save_pretrained"):
        with tempfile.TemporaryDirectory() as scratch, hub.loading(name):
            hub.save_pretrained(given, Path(scratch))
            origin = hub.model_folder(given.name_or_path or scratch)
            return _from_transformers(name, Path(scratch, "model.safetensors"), origin, side)
    if not isinstance(given, str):
        spec = BackboneSpec(name, "", {}, *_timm_preprocessing(given, side), "module")
        return ImageBackbone(spec, copy.deepcopy(given))
    name, weights = find_weights(name)
    with hub.loading(name):
        config = hub.read_settings(weights.with_name("config.json"))
        if "model_type" in config and "architecture" not in config:
            return _from_transformers(name, weights, weights.parent, side)
        return _from_timm(name, weights, config, side)


def find_weights(name: str) -> tuple[str, Path]:
    """Give the name to store and the file of weights. resnet50 is timm/resnet50.a1_in1k."""
    path = Path(name).expanduser()
    if path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".pkl"):
        raise InputError(
            f"{name} is a pickle, which could run code, so cmbrl does not open it. "
            "Save its weights with safetensors.torch.save_file, and pass that file."
        )
    if path.suffix.lower() == ".safetensors":
        return path.name, path
    if any(path.glob("model*.safetensors")):
        return path.name, path / "model.safetensors"
    if "/" not in name:
        import timm

        known = [*timm.list_pretrained(), *timm.list_models()]
        if name not in known:
            raise InputError(
                f"There is no backbone {name!r}.{nearest_name(name, known)} Give a timm "
                "model, a repository such as microsoft/resnet-50, a folder, or none for raw pixels."
            )
        name = getattr(timm.models.get_pretrained_cfg(name), "hf_hub_id", None) or f"timm/{name}"
    return name, hub.model_folder(name) / "model.safetensors"


def empty_network(architecture: str, arguments: Mapping[str, Any]) -> nn.Module:
    """Build a timm model with random weights, and without its classifier."""
    import timm

    # A file's arguments must not make timm download weights, or unpickle a checkpoint.
    fixed = {"num_classes": 0, "pretrained": False, "checkpoint_path": None}
    with torch.random.fork_rng(devices=[]):
        return timm.create_model(architecture, **{**arguments, **fixed})


def _from_timm(name: str, weights: Path, config: dict[str, Any], side: int | None) -> ImageBackbone:
    """Load a timm model, whose architecture is named by its config or else by its file.

    In resnet50.a1_in1k.safetensors, the tag a1_in1k also decides the preprocessing.
    """
    import timm

    is_tagged = weights.stem in timm.list_pretrained()
    from_name = weights.stem if is_tagged else weights.stem.partition(".")[0]
    architecture, arguments = config.get("architecture", from_name), config.get("model_args", {})
    state = safetensors.torch.load_file(weights)
    if not timm.is_model(architecture):
        raise InputError(
            f"{name} is no model of timm or transformers. Name a file after its architecture, "
            "such as resnet50.safetensors, or put the model's config.json beside it."
        )
    network = empty_network(architecture, arguments)
    missing, _ = network.load_state_dict(state, strict=False)  # The file may hold a classifier.
    if missing:
        raise InputError(f"{name} does not hold a {architecture}: it lacks {missing[0]}.")
    inputs = _timm_preprocessing(network, side, config.get("pretrained_cfg"))
    return ImageBackbone(BackboneSpec(name, architecture, arguments, *inputs), network)


def _timm_preprocessing(
    network: nn.Module, side: int | None, published: dict[str, Any] | None = None
) -> tuple[int, list[float], list[float]]:
    """Find the side of a model's images, and the mean and standard deviation of their channels."""
    from timm.data.config import resolve_data_config

    inputs = resolve_data_config(pretrained_cfg=published, model=network)
    return side or inputs["input_size"][-1], list(inputs["mean"]), list(inputs["std"])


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
        self.is_siglip: bool = model.config.model_type == "siglip_vision_model"

    def forward(self, images: Tensor) -> Tensor:
        options: dict[str, Any] = {"interpolate_pos_encoding": True} if self.is_siglip else {}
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


def _from_transformers(name: str, weights: Path, origin: Path, side: int | None) -> ImageBackbone:
    """Load a transformers model without its head. Of CLIP and its like, that is the image tower.

    `origin` is the folder that the model was first loaded from, which has its image processor.
    """
    from transformers import AutoConfig, AutoModel

    with hub.quiet_transformers():
        config = AutoConfig.from_pretrained(weights.parent, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    if config.model_type == "vit_mae":
        config.mask_ratio = 0.0
    if weights.name != "model.safetensors":
        config.transformers_weights = weights.name
    model, has_pooler = hub.load_pretrained(AutoModel, weights.parent, config)
    if "pixel_values" not in model.main_input_name:
        raise ValueError(f"a {config.model_type} model reads no images")
    with hub.quiet_transformers():
        own_side, mean, std, bgr = _transformers_preprocessing(origin, config)
    arguments: dict[str, Any] = {
        "pooled": has_pooler and not _has_random_pooler(model, origin),
        "class_token": any("cls_token" in key for key in model.state_dict()),
        "bgr": bgr,
    }
    if side is None and config.model_type == "siglip_vision_model" and _is_base_size(config):
        side = SIGLIP_SIDE
    spec = BackboneSpec(name, "", arguments, side or own_side, mean, std, "transformers")
    return ImageBackbone(spec, PooledTransformer(model, **arguments))


def _is_base_size(config: Any) -> bool:
    """Whether a SigLIP model has the shape for which its quicker reading was measured."""
    return (config.image_size, config.patch_size, config.num_hidden_layers) == (224, 16, 12)


def _has_random_pooler(model: nn.Module, origin: Path) -> bool:
    """Whether transformers drew the pooler at random, as it does for a classifier's weights.

    Such a pooler's biases are all 0. It is also missing from the files in `origin`, unless the
    model was saved again since. Then the sign is that the other layers' biases have been trained.
    """
    biases = {key: value for key, value in model.named_parameters() if key.endswith("bias")}
    of_pooler = [value for key, value in biases.items() if "pooler" in key]
    if not of_pooler or any(value.any() for value in of_pooler):
        return False
    published = []
    for path in origin.glob("model*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            published += file.keys()
    was_published = any("pooler" in key for key in published)
    return not was_published or any(value.any() for value in biases.values())


def _transformers_preprocessing(
    folder: Path, config: Any
) -> tuple[int, list[float], list[float], bool]:
    """Find the side, the channels' mean and standard deviation, and whether they are reversed.

    Each kind of image processor has its own settings for these. So they are measured, by passing
    it a black, a white and a red image. Without a processor, they are ImageNet's.
    """
    from transformers import AutoImageProcessor, BitImageProcessor

    names = "preprocessor_config.json", "processor_config.json"
    if not any((folder / name).is_file() for name in names):
        side = int(np.min(getattr(config, "image_size", None) or IMAGENET_SIDE))
        if config.model_type == "dinov2":  # Its config says 518, and its processor 224.
            side = min(side, IMAGENET_SIDE)
        return side, IMAGENET_MEAN, IMAGENET_STD, False
    try:
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except ValueError:  # It names no class of transformers. This one takes the common settings.
        settings: dict[str, Any] = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
        settings |= BitImageProcessor.get_image_processor_dict(folder)[0]
        processor = BitImageProcessor(**{"do_center_crop": "crop_size" in settings, **settings})
    size = IMAGENET_SIDE, IMAGENET_SIDE
    images = [Image.new("RGB", size, colour) for colour in ("black", "white", "red")]
    pixels = processor(images, return_tensors="pt")["pixel_values"].double()
    if pixels.ndim != 4:
        raise ValueError("its image processor gives patches or tiles, and not whole images")
    black, white, red = pixels[..., pixels.shape[2] // 2, pixels.shape[3] // 2]
    bgr = bool(red[2] != black[2])
    moments = torch.stack([-black, torch.ones(3)]) / (white - black)
    mean, std = (moments.flip(1) if bgr else moments).tolist()
    return min(pixels.shape[2:]), mean, std, bgr
