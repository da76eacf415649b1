"""Small pictures of inputs, as data URLs."""

import io
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from cmbrl.inputs.images.decode import UnreadableImage, decode, file_bytes
from cmbrl.model.trained import Model
from cmbrl.report.templates import data_url

THUMBNAIL = (96, 96)


@dataclass(frozen=True)
class Picture:
    url: str
    caption: str = ""


def pixel_pictures(model: Model, x: Tensor, reference: Tensor) -> list[Picture]:
    """Draw scaled rows of pixels, with the range of the `reference` rows as black and white."""
    undo, shape = model.preprocessing.scaler.undo, model.preprocessing.reader.image_shape or []
    low, high = undo(torch.stack(reference.aminmax(dim=0))).aminmax()
    images = (undo(x) - low) / (high - low).clamp(min=1e-12)
    return [Picture(_encoded(image.view(shape), "png")) for image in images]


def thumbnails(paths: list[str]) -> list[Picture]:
    pictures = []
    for path in paths:
        try:
            url = _encoded(decode(file_bytes(path), THUMBNAIL), "jpeg")
        except UnreadableImage:  # It was moved after it was read.
            continue
        pictures.append(Picture(url, "/".join(Path(path).parts[-3:])[:200]))
    return pictures


def _encoded(image: Tensor, kind: str) -> str:
    """One channel is drawn grey, and the first three of several as red, green and blue."""
    rgb = image.expand(3, -1, -1) if len(image) == 1 else pad(image, (0, 0, 0, 0, 0, 1))[:3]
    buffer = io.BytesIO()
    Image.fromarray((255 * rgb.clamp(0, 1)).round().byte().permute(1, 2, 0).numpy()).save(
        buffer, kind
    )
    return data_url(buffer.getvalue(), kind)
