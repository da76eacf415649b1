"""Find a backbone by name on the Hugging Face hub, or in a local file."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
from httpx2 import HTTPError
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from timm.data.config import resolve_data_config
from torch import Tensor

from cmbrl.errors import InputError, nearest_name
from cmbrl.images.backbone import Backbone, BackboneSpec, empty_network
from cmbrl.images.dinov2 import dinov2_as_timm

PICKLE_SUFFIXES = {".pt", ".pth", ".bin", ".ckpt", ".pkl"}
DINOV2_SIDE = 224


def load_backbone(name: str, side: int | None = None) -> Backbone:
    """`name` is a timm model, a DINOv2 repository, or a safetensors file or its folder."""
    path = Path(name).expanduser()
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise InputError(
            f"{name} is a pickle, which could run code, so cmbrl does not open it. "
            "Save its weights with safetensors.torch.save_file, and pass that file."
        )
    if path.suffix.lower() == ".safetensors":
        return _from_file(path.name, path, path.with_name("config.json"), side)
    if (path / "model.safetensors").is_file():
        return _from_file(path.name, path / "model.safetensors", path / "config.json", side)
    repository = _repository(name)
    weights, config = (_download(repository, file) for file in ("model.safetensors", "config.json"))
    return _from_file(repository, weights, config, side)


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
            "model, facebook/dinov2-small, a .safetensors file, or none for raw pixels."
        )
    config = timm.models.get_pretrained_cfg(name)
    return str((config and config.hf_hub_id) or f"timm/{name}")


def _download(repository: str, file: str) -> Path:
    try:
        return Path(hf_hub_download(repository, file))
    except (OSError, ValueError, HTTPError) as error:
        raise InputError(
            f"Cannot download {file} of the backbone {repository!r} ({type(error).__name__}). "
            "Check the name and the network, or give a folder that holds its model.safetensors "
            "and config.json."
        ) from None


def _from_file(name: str, weights: Path, config_path: Path, side: int | None) -> Backbone:
    """A config.json beside the weights names the architecture, or else the file's name does."""
    try:
        named = {"architecture": weights.stem.partition(".")[0]}
        config = json.loads(config_path.read_bytes()) if config_path.is_file() else named
        tensors = safetensors.torch.load_file(weights)
        if config.get("model_type") == "dinov2":
            config, tensors = dinov2_as_timm(config, tensors, side or DINOV2_SIDE)
        return _timm(name, config, tensors, side)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot use {weights} as a backbone: {reason}") from None


def _timm(
    name: str, config: dict[str, Any], weights: dict[str, Tensor], side: int | None
) -> Backbone:
    architecture, arguments = config.get("architecture", ""), config.get("model_args", {})
    if not timm.is_model(architecture):
        raise InputError(
            f"{name} is neither a timm model nor DINOv2. Name a local file after its architecture, "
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
