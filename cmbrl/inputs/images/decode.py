"""Decode image files to upright RGB tensors."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base
from torch import Tensor

from cmbrl.inputs.dataset import DATA_URL
from cmbrl.utils.progress import progress

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
"""Pillow knows more, some of which it hands to an external interpreter."""
MAX_FILE_BYTES = 2**30

Size = tuple[int, int]
"""Width and height."""


class UnreadableImage(Exception):
    """Raised when an image cannot be decoded. The message gives the reason."""


def file_bytes(path: str) -> bytes:
    """Read a file, or the content of a data URL."""
    try:
        if path.startswith(DATA_URL):
            return base64.b64decode(path.partition(",")[2])
        if not Path(path).is_file():
            raise UnreadableImage("there is no such file")
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise UnreadableImage("the file is larger than 1 GiB")
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise UnreadableImage(getattr(error, "strerror", error)) from None


def open_image(content: bytes, wanted: Size | None = None, tiff_tags: bool = True) -> Image.Image:
    """Decode an upright image in mode RGB, or in mode F from 0 to 1 for more than 8 bits of grey.

    A JPEG far larger than `wanted` is decoded at a fraction of its size, which is much faster.
    `tiff_tags` scales such grey values by the depth and polarity that a TIFF states.
    """
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
        if wanted:
            image.draft(None, (2 * max(wanted),) * 2)
        image.load()  # Pillow turns a TIFF here, and drops its orientation.
        orientation = image.getexif().get(Base.Orientation, 1)
        if image.mode == "F" or image.mode.startswith("I"):
            image = _unit_grey(image, getattr(image, "tag_v2", {}) if tiff_tags else {})
        elif image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
        else:
            image = image.convert("RGB")
        image.info.clear()  # exif_transpose writes all tags anew, and fails on a malformed one.
        image.getexif()[Base.Orientation] = orientation
        ImageOps.exif_transpose(image, in_place=True)
        return image
    except UnidentifiedImageError:
        raise UnreadableImage("it is not an image in a known format") from None
    except Exception as error:  # A damaged file can make Pillow raise almost anything.
        raise UnreadableImage(str(error) or type(error).__name__) from None


def upright_size(content: bytes) -> Size:
    """Read the size of a readable image from its header, as it is once turned upright."""
    with Image.open(io.BytesIO(content), formats=FORMATS) as image:
        is_sideways = image.format != "TIFF" and image.getexif().get(Base.Orientation) in range(
            5, 9
        )
        return (image.height, image.width) if is_sideways else image.size


def _unit_grey(image: Image.Image, tags: Mapping[int, Any]) -> Image.Image:
    """Scale grey values of more than 8 bits to between 0 and 1, which Pillow does not do."""
    values = np.asarray(image, dtype=np.float32)
    white = 1
    if image.mode != "F":
        white = 2 ** min(np.ravel(tags.get(Base.BitsPerSample, 16))[0], 16) - 1
        # A camera with 12 bits may store 16, and say so in this tag.
        if (stated := np.ravel(tags.get(Base.MaxSampleValue, 0))[0]) in (1_023, 4_095, 16_383):
            white = stated
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its grey values are not all between 0 and {white:,}")
    values = values / np.float32(white)
    return Image.fromarray(1 - values if tags.get(Base.PhotometricInterpretation) == 0 else values)


def decode(content: bytes, size: Size, tiff_tags: bool = True) -> Tensor:
    """Decode to (3, height, width), from 0 to 1. The whole image is resized, and not cropped."""
    image = open_image(content, size, tiff_tags).resize(size, Image.Resampling.BICUBIC)
    values = torch.from_numpy(np.array(image))
    if image.mode == "F":
        return values.clamp(0, 1).expand(3, -1, -1)
    return values.permute(2, 0, 1) / 255


@dataclass
class ImageLoader:
    """Reads image files in batches, and records those that it cannot read."""

    paths: Sequence[str]
    tiff_tags: bool = True
    problems: dict[int, str] = field(default_factory=dict)
    """Why each unreadable row is so."""
    stacks: set[int] = field(default_factory=set)
    """The rows whose file has several pages. Only the first is read."""

    def content(self, row: int) -> bytes | None:
        try:
            content = file_bytes(self.paths[row])
        except UnreadableImage as error:
            self.problems[row] = str(error)
            return None
        # Decoding reports a damaged file. A phone's JPEG with a depth map, an MPO, is no stack.
        with suppress(Exception), Image.open(io.BytesIO(content), formats=FORMATS) as image:
            if image.format != "MPO" and getattr(image, "is_animated", False):
                self.stacks.add(row)
        return content

    def batches(
        self, rows: Sequence[int], size: Size, batch_size: int
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yield the readable rows and their images. Threads decode the next batch meanwhile."""

        def attempt(row: int) -> tuple[int, Tensor | None]:
            content = self.content(row)
            try:
                return row, None if content is None else decode(content, size, self.tiff_tags)
            except UnreadableImage as error:
                self.problems[row] = str(error)
                return row, None

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            ahead = pool.map(attempt, rows[:batch_size])
            for start in progress(range(0, len(rows), batch_size), "Reading images", "batch"):
                images = {row: image for row, image in ahead if image is not None}
                ahead = pool.map(attempt, rows[start + batch_size : start + 2 * batch_size])
                if images:
                    yield list(images), torch.stack(list(images.values()))

    def pixels(self, size: Size) -> Tensor:
        """Flatten each image to a row. That of an unreadable file is 0."""
        values = torch.zeros(len(self.paths), 3 * size[0] * size[1])
        for rows, images in self.batches(range(len(self.paths)), size, batch_size=256):
            values[rows] = images.flatten(1)
        return values
