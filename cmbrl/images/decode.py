"""Any ordinary image file as an upright RGB tensor."""

import base64
import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
"""Pillow knows more, some of which it hands to an external interpreter."""
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".pbm"}
)
MAX_FILE_BYTES = 2**30
DATA_URL = "data:image/"
"""An image may stand in place of its path, in base64, as a client of a served model needs."""

Size = tuple[int, int]
"""Width and height."""


class UnreadableImage(Exception):
    """Its text is the reason, as the user reads it."""


def file_bytes(path: str) -> bytes:
    try:
        if path.startswith(DATA_URL):
            return base64.b64decode(path.partition(",")[2])
        if not Path(path).is_file():
            raise UnreadableImage("there is no such file")
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise UnreadableImage("the file is larger than 1 GiB")
        return Path(path).read_bytes()
    except OSError as error:
        raise UnreadableImage(error.strerror) from None
    except ValueError as error:
        raise UnreadableImage(str(error)) from None


def open_image(content: bytes, wanted: Size | None = None) -> Image.Image:
    """Upright, and in mode RGB, or F from 0 to 1 for more than 8 bits of grey.

    A JPEG far larger than `wanted` is decoded at a fraction of its size, which is much faster.
    """
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
        if wanted:
            image.draft(None, (2 * max(wanted),) * 2)
        image = ImageOps.exif_transpose(image)
        if image.mode == "F" or image.mode.startswith("I"):
            return Image.fromarray(_unit_grey(image))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except UnidentifiedImageError:
        raise UnreadableImage("it is not an image in a known format") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UnreadableImage(str(error)) from None


def _unit_grey(image: Image.Image) -> np.ndarray:
    values = np.asarray(image, dtype=np.float32)
    white = 1 if image.mode == "F" else 65_535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its grey values are not all between 0 and {white:,}")
    return values / np.float32(white)


def decode(content: bytes, size: Size) -> Tensor:
    """(3, height, width), from 0 to 1. The whole image is resized, and nothing is cropped."""
    image = open_image(content, size).resize(size, Image.Resampling.BICUBIC)
    values = torch.from_numpy(np.array(image))
    if image.mode == "F":
        return values.clamp(0, 1).expand(3, -1, -1)
    return values.permute(2, 0, 1) / 255
