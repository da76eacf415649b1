"""DINOv2 as Hugging Face publishes it, renamed for timm.

The default backbone then needs no import of transformers, which takes seconds, and its position
embeddings are interpolated once and not for every batch.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

_LAYERS = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.": "",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "weights_in": "fc1",
    "weights_out": "fc2",
    "layernorm": "norm",
}
_PREPROCESSING = {
    "crop_size": {"height": 224, "width": 224},
    "do_center_crop": True,
    "do_normalize": True,
    "do_rescale": True,
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
    "rescale_factor": 1 / 255,
}


def is_published_dinov2(config: dict[str, Any], preprocessing: dict[str, Any]) -> bool:
    """Whether a model is a DINOv2 that wants its images as the published ones do."""
    as_published = all(preprocessing.get(key) == value for key, value in _PREPROCESSING.items())
    return config.get("model_type") == "dinov2" and (as_published or not preprocessing)


def dinov2_as_timm(
    config: dict[str, Any], weights: dict[str, Tensor], side: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and weights of the same network, whose features are its class token."""
    renamed = {}
    for key, value in weights.items():
        name = key.removeprefix("dinov2.")
        for theirs, ours in _LAYERS.items():
            name = name.replace(theirs, ours)
        if "attention.query" in key:
            parts = [weights[key.replace("query", part)] for part in ("query", "key", "value")]
            renamed[name.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
        else:
            renamed[name] = value
    patch = config["patch_size"]
    renamed["pos_embed"] = _resize(
        renamed["pos_embed"], config["image_size"] // patch, side // patch
    )
    timm_config = {
        "architecture": f"vit_{'giant' if config['use_swiglu_ffn'] else 'small'}_patch14_dinov2",
        "model_args": {
            "img_size": side,
            "patch_size": patch,
            "embed_dim": config["hidden_size"],
            "depth": config["num_hidden_layers"],
            "num_heads": config["num_attention_heads"],
        },
        "pretrained_cfg": {"input_size": [3, side, side]},
    }
    return timm_config, renamed


def _resize(positions: Tensor, old: int, new: int) -> Tensor:
    """Interpolate the patches' position embeddings, which follow the class token's."""
    grid = positions[:, 1:].mT.unflatten(-1, (old, old))
    resized = interpolate(grid, (new, new), mode="bicubic").flatten(-2).mT
    return torch.cat([positions[:, :1], resized], 1)
