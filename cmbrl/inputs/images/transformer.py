"""An image model of transformers, and the inputs that its own image processor gives it."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn

from cmbrl.inputs.networks import load_weights, loading

USUAL_SIDE = 224
IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class ImageTransformer(nn.Module):
    """Maps normalised images to a vector each."""

    def __init__(self, model: Any, pooled: bool, class_token: bool, bgr: bool = False) -> None:
        """The vector is the pooled output if there is one, else the class token or the mean."""
        super().__init__()
        self.model, self.pooled, self.class_token, self.bgr = model, pooled, class_token, bgr

    @classmethod
    def pretrained(cls, folder: Path, origin: Path) -> Self:
        """Load a model without its head. Of CLIP and its like, only the image tower is loaded."""
        from transformers import AutoConfig, AutoModel

        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config = getattr(config, "vision_config", config)
        if config.model_type == "vit_mae":
            config.mask_ratio = 0.0
        model, is_whole = load_weights(AutoModel, folder, config)
        if "pixel_values" not in model.main_input_name:
            raise ValueError(f"a {config.model_type} model reads no images")
        pooled = is_whole and not _has_random_pooler(model, origin)
        return cls(model, pooled, any("cls_token" in key for key in model.state_dict()))

    @classmethod
    def stored(cls, folder: Path, name: str, arguments: dict[str, Any]) -> Self:
        from transformers import AutoConfig, AutoModel

        with loading(name):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            return cls(load_weights(AutoModel, folder, config)[0], **arguments)

    def forward(self, images: Tensor) -> Tensor:
        options = {}
        if self.model.config.model_type == "vit_mae" and not self.model.config.mask_ratio:
            # It sorts its patches by this noise, and would otherwise draw it.
            order = torch.arange(self.model.embeddings.patch_embeddings.num_patches)
            options["noise"] = order.to(images.device).expand(len(images), -1)
        output = self.model(images.flip(1) if self.bgr else images, **options)
        if self.pooled and output.get("pooler_output") is not None:
            return output.pooler_output
        last: Tensor = output.last_hidden_state
        if last.ndim == 4:
            return last.mean((2, 3))
        return last[:, 0] if self.class_token else last.mean(1)


def _has_random_pooler(model: nn.Module, origin: Path) -> bool:
    """Whether transformers drew the pooler, because the model was a classifier's, which has none.

    Then the files in `origin` lack it. If the model was saved again since, the pooler's biases are
    still 0, as they start, while other layers' have been trained.
    """
    biases = {key: value for key, value in model.named_parameters() if key.endswith("bias")}
    own = [value for key, value in biases.items() if "pooler" in key]
    if not own or any(value.any() for value in own):
        return False
    published = []
    for path in origin.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            published += file.keys()
    was_published = any("pooler" in key for key in published)
    return not was_published or any(value.any() for value in biases.values())


def published_inputs(folder: Path, config: Any) -> tuple[int, list[float], list[float], bool]:
    """Find the side, the mean and deviation of RGB, and whether the channels are then reversed.

    They are measured on the model's own image processor, since each kind has its own settings for
    them. Without one, images are normalised as for ImageNet.
    """
    from PIL import Image
    from transformers import AutoImageProcessor, BitImageProcessor

    if not any((folder / name).is_file() for name in PROCESSOR_FILES):
        side = int(np.min(getattr(config, "image_size", None) or USUAL_SIDE))
        return side, IMAGENET_MEAN, IMAGENET_STD, False
    try:
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except ValueError:  # It names no class of transformers. This one has the common settings.
        settings: dict[str, Any] = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
        settings |= BitImageProcessor.get_image_processor_dict(folder)[0]
        processor = BitImageProcessor(**{"do_center_crop": "crop_size" in settings, **settings})
    colours = [Image.new("RGB", (USUAL_SIDE,) * 2, name) for name in ("black", "white", "red")]
    pixels = processor(colours, return_tensors="pt")["pixel_values"].double()
    if pixels.ndim != 4:
        raise ValueError("its image processor gives patches or tiles, and not whole images")
    black, white, red = pixels[..., pixels.shape[2] // 2, pixels.shape[3] // 2]
    bgr = bool(red[2] != black[2])
    mean, std = torch.stack([-black, torch.ones(3)]).div(white - black).flip([1] * bgr).tolist()
    return min(pixels.shape[2:]), mean, std, bgr
