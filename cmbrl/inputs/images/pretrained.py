"""Find a backbone by name on the Hugging Face hub, or in a local file."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
from safetensors import SafetensorError
from timm.data.config import resolve_data_config
from torch import Tensor

from cmbrl.errors import InputError, nearest_name
from cmbrl.inputs.images.backbone import Backbone, BackboneSpec, empty_network
from cmbrl.inputs.images.dinov2 import dinov2_as_timm, is_published_dinov2
from cmbrl.inputs.images.transformer import USUAL_SIDE, ImageTransformer, published_inputs
from cmbrl.inputs.networks import build_module, json_in, loading, model_folder, save_pretrained
from cmbrl.utils.plugins import import_path_of, is_import_path

PICKLE_SUFFIXES = {".pt", ".pth", ".bin", ".ckpt", ".pkl"}


def load_backbone(name: str, side: int | None = None) -> Backbone:
    """Load a timm or transformers model from the hub or a folder, or a `package.module:Name`."""
    path = Path(name).expanduser()
    if is_import_path(name):
        return backbone_of(build_module(name), side)
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise InputError(
            f"{name} is a pickle, which could run code, so cmbrl does not open it. "
            "Save its weights with safetensors.torch.save_file, and pass that file."
        )
    if path.suffix.lower() == ".safetensors":
        return _from_file(path.name, path, side)
    if any(path.glob("model*.safetensors")):
        return _from_file(path.name, path / "model.safetensors", side)
    repository = _repository(name)
    return _from_file(repository, model_folder(repository) / "model.safetensors", side)


def backbone_of(module: Any, side: int | None = None) -> Backbone:
    """Wrap a copy of a user's module, which maps (rows, 3, side, side) to features.

    It gets images normalised as for ImageNet, unless it says otherwise as timm's models do.
    """
    if hasattr(module, "save_pretrained"):
        with tempfile.TemporaryDirectory() as scratch:
            save_pretrained(module, Path(scratch))
            origin = model_folder(module.name_or_path) if module.name_or_path else Path(scratch)
            return _transformers(import_path_of(module), Path(scratch), origin, side)
    inputs = resolve_data_config(model=module)
    mean, std, own = list(inputs["mean"]), list(inputs["std"]), inputs["input_size"][-1]
    spec = BackboneSpec(import_path_of(module), "", {}, side or own, mean, std, "module")
    return _checked(Backbone(spec, copy.deepcopy(module)), own)


def _repository(name: str) -> str:
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if "/" in name and not name.startswith("timm/"):
        return name
    if name.startswith("dinov2"):
        return f"facebook/{name}"
    name = name.removeprefix("timm/")
    known = timm.list_models(pretrained=True)
    untagged = sorted({model.partition(".")[0] for model in known})
    if name not in known and name not in untagged:
        raise InputError(
            f"There is no backbone {name!r}.{nearest_name(name, known + untagged)} Give a timm "
            "model, a repository such as microsoft/resnet-50, a folder, or none for raw pixels."
        )
    config = timm.models.get_pretrained_cfg(name)
    return str((config and config.hf_hub_id) or f"timm/{name}")


def _from_file(name: str, weights: Path, side: int | None) -> Backbone:
    """Load a backbone from its weights file.

    A config.json beside the weights names the architecture, or else the file's name does.
    """
    folder = weights.parent
    try:
        config = json_in(folder / "config.json") or _named(weights)
        is_dinov2 = is_published_dinov2(config, json_in(folder / "preprocessor_config.json"))
        if "model_type" in config and "architecture" not in config and not is_dinov2:
            if weights.name != "model.safetensors":
                raise ValueError("transformers needs it to be named model.safetensors.")
            return _transformers(name, folder, folder, side)
        tensors = safetensors.torch.load_file(weights)
        if is_dinov2:
            config, tensors = dinov2_as_timm(config, tensors, side or USUAL_SIDE)
        return _timm(name, config, tensors, side)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot use {weights} as a backbone: {reason}") from None


def _named(weights: Path) -> dict[str, Any]:
    """Read a timm model's name from its file's.

    In resnet50.a1_in1k.safetensors, the tag says how the weights want their images.
    """
    is_tagged = weights.stem in timm.list_pretrained()
    return {"architecture": weights.stem if is_tagged else weights.stem.partition(".")[0]}


def _transformers(name: str, folder: Path, origin: Path, side: int | None) -> Backbone:
    """Load the model in `folder`. It was first loaded from `origin`, which has its settings."""
    with loading(name):
        network = ImageTransformer.pretrained(folder, origin)
        own, mean, std, network.bgr = published_inputs(origin, network.model.config)
    arguments = {"pooled": network.pooled, "class_token": network.class_token, "bgr": network.bgr}
    spec = BackboneSpec(name, "", arguments, side or own, mean, std, "transformers")
    return _checked(Backbone(spec, network), own)


def _checked(backbone: Backbone, own_side: int) -> Backbone:
    """Try the network once. images.side is blamed only if it changed the size."""
    try:
        backbone.features  # noqa: B018
    except InputError as error:
        if backbone.spec.side == own_side:
            raise
        raise InputError(f"{error} Leave images.side at auto, which gives {own_side}.") from None
    return backbone


def _timm(
    name: str, config: dict[str, Any], weights: dict[str, Tensor], side: int | None
) -> Backbone:
    architecture, arguments = config.get("architecture", ""), config.get("model_args", {})
    if not timm.is_model(architecture):
        raise InputError(
            f"{name} is no model of timm or transformers. Name a file after its architecture, "
            "such as resnet50.safetensors, or put the model's config.json beside it."
        )
    network = empty_network(architecture, arguments)
    # The file may hold a classifier too, which is left out.
    missing, _ = network.load_state_dict(weights, strict=False)
    if missing:
        raise InputError(f"{name} does not hold a {architecture}: it lacks {missing[0]}.")
    inputs = resolve_data_config(pretrained_cfg=config.get("pretrained_cfg"), model=network)
    own, mean, std = inputs["input_size"][-1], list(inputs["mean"]), list(inputs["std"])
    if side not in (None, own) and network.pretrained_cfg.get("fixed_input_size"):  # type: ignore[union-attr, operator]
        raise InputError(f"{name} reads {own} pixels a side only. Leave images.side at auto.")
    return Backbone(BackboneSpec(name, architecture, arguments, side or own, mean, std), network)
