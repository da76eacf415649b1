"""Make an image backbone from what the user gives: a name on the hub, a path, or a module.

timm and transformers each take seconds to import, and a backbone needs only one of them.
"""

import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from cmbrl.errors import InputError, nearest_name
from cmbrl.inputs import hub
from cmbrl.inputs.backbone import build_module
from cmbrl.inputs.images.backbone import (
    BackboneSpec,
    ImageBackbone,
    PooledTransformer,
    empty_network,
)
from cmbrl.utils.plugins import import_path_of, is_import_path

IMAGENET_SIDE = 224
IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]


def load_backbone(name: str, side: int | None = None) -> ImageBackbone:
    """Load a model of timm or transformers from the hub or a path, or a `package.module:Name`.

    `side` replaces the size of the images that the model was published for.
    """
    if is_import_path(name):
        return backbone_of(build_module(name), side)
    path = Path(name).expanduser()
    if path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".pkl"):
        raise InputError(
            f"{name} is a pickle, which could run code, so cmbrl does not open it. "
            "Save its weights with safetensors.torch.save_file, and pass that file."
        )
    if path.suffix.lower() == ".safetensors":
        name, weights = path.name, path
    elif any(path.glob("model*.safetensors")):
        name, weights = path.name, path / "model.safetensors"
    else:
        name = _repository(name)
        weights = hub.model_folder(name) / "model.safetensors"
    with hub.loading(name):
        config = hub.read_settings(weights.with_name("config.json"))
        if "model_type" in config and "architecture" not in config:
            return _from_transformers(name, weights, weights.parent, side)
        return _from_timm(name, weights, config, side)


def backbone_of(module: Any, side: int | None = None) -> ImageBackbone:
    """Wrap a copy of a user's module, which maps (rows, 3, side, side) to features.

    Its images are normalised as for ImageNet, unless it is a model of timm or transformers.
    """
    name = import_path_of(module)
    if hasattr(module, "save_pretrained"):
        with tempfile.TemporaryDirectory() as scratch, hub.loading(name):
            hub.save_pretrained(module, Path(scratch))
            origin = hub.model_folder(module.name_or_path or scratch)
            return _from_transformers(name, Path(scratch, "model.safetensors"), origin, side)
    own_side, mean, std = _timm_preprocessing(module)
    spec = BackboneSpec(name, "", {}, side or own_side, mean, std, "module")
    return _checked(ImageBackbone(spec, copy.deepcopy(module)), own_side)


def _repository(name: str) -> str:
    """Find a model's repository on the hub, such as timm/resnet50.a1_in1k for resnet50."""
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if "/" in name and not name.startswith("timm/"):
        return name
    if name.startswith("dinov2"):
        return f"facebook/{name}"
    import timm

    name = name.removeprefix("timm/")
    known = timm.list_models(pretrained=True)
    known += sorted({model.partition(".")[0] for model in known})
    if name not in known:
        raise InputError(
            f"There is no backbone {name!r}.{nearest_name(name, known)} Give a timm "
            "model, a repository such as microsoft/resnet-50, a folder, or none for raw pixels."
        )
    config = timm.models.get_pretrained_cfg(name)
    return getattr(config, "hf_hub_id", None) or f"timm/{name}"


def _checked(backbone: ImageBackbone, own_side: int) -> ImageBackbone:
    """Run the network once. An error names images.side only if that changed the size."""
    try:
        backbone.features  # noqa: B018
    except InputError as error:
        if backbone.spec.side == own_side:
            raise
        raise InputError(f"{error} Leave images.side at auto, which gives {own_side}.") from None
    return backbone


def _from_timm(name: str, weights: Path, config: dict[str, Any], side: int | None) -> ImageBackbone:
    """Load a timm model, whose architecture is named by its config or else by its file.

    In resnet50.a1_in1k.safetensors, the tag a1_in1k also decides the preprocessing.
    """
    import timm

    is_tagged = weights.stem in timm.list_pretrained()
    from_name = weights.stem if is_tagged else weights.stem.partition(".")[0]
    architecture = config.get("architecture", from_name)
    arguments = config.get("model_args", {})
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
    own_side, mean, std = _timm_preprocessing(network, config.get("pretrained_cfg"))
    spec = BackboneSpec(name, architecture, arguments, side or own_side, mean, std)
    return _checked(ImageBackbone(spec, network), own_side)


def _timm_preprocessing(
    network: nn.Module, published: dict[str, Any] | None = None
) -> tuple[int, list[float], list[float]]:
    """Find the side of a model's images, and the mean and standard deviation of their channels."""
    from timm.data.config import resolve_data_config

    inputs = resolve_data_config(pretrained_cfg=published, model=network)
    return inputs["input_size"][-1], list(inputs["mean"]), list(inputs["std"])


def _from_transformers(name: str, weights: Path, origin: Path, side: int | None) -> ImageBackbone:
    """Load a transformers model without its head. Of CLIP and its like, that is the image tower.

    `origin` is the folder that the model was first loaded from, which has its image processor.
    """
    from transformers import AutoConfig, AutoModel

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
    arguments = {
        "pooled": has_pooler and not _has_random_pooler(model, origin),
        "class_token": any("cls_token" in key for key in model.state_dict()),
        "bgr": bgr,
    }
    spec = BackboneSpec(name, "", arguments, side or own_side, mean, std, "transformers")
    return _checked(ImageBackbone(spec, PooledTransformer(model, **arguments)), own_side)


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
