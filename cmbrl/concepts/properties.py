"""Properties of images that need no model: colour, brightness, contrast, sharpness and size."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.images.decode import UnreadableImage, decode, file_bytes, upright_size
from cmbrl.utils.progress import map_in_threads

SIDE = 96
"""A file is measured at this size."""
TINY = 1e-6


def of_pixels(pixels: Array) -> dict[str, Array]:
    """Measure images of shape (rows, channels, height, width). Each property has columns.

    `colour` is the prevailing hue, as a direction among the channels: the mean of the pixels'
    departures from grey, over their mean length. So it does not depend on how much is coloured.
    """
    images = torch.tensor(pixels, dtype=torch.float32).nan_to_num()
    grey = images.mean(1)
    chroma = (images - grey[:, None]).flatten(2)
    saturation = chroma.square().sum(1).sqrt().mean(1)
    contrast = grey.flatten(1).std(1, correction=0)
    # The energy of the second differences, as a share of the contrast's.
    curvature = sum(
        grey.diff(2, axis).square().flatten(1).nanmean(1).nan_to_num() for axis in (1, 2)
    )
    found = {
        "colour": chroma.mean(2) / (saturation[:, None] + TINY),
        "saturation": saturation / (images.flatten(1).abs().mean(1) + TINY),
        "brightness": grey.flatten(1).mean(1),
        "contrast": contrast,
        "sharpness": (curvature / (contrast.square() + TINY) + TINY).log(),
    }
    return {name: own.numpy().reshape(len(images), -1) for name, own in found.items()}


def of_files(paths: Sequence[str]) -> dict[str, Array]:
    """Measure image files. `size` is the log of the area, and `shape` that of width / height."""
    parts = np.array_split(np.array(paths, dtype=object), len(paths) // 64 + 1)
    found = map_in_threads(_of_some_files, parts, "Measuring images", "batch")
    return {name: np.vstack([part[name] for part in found]) for name in found[0]}


def _of_some_files(paths: Array) -> dict[str, Array]:
    images, sizes = torch.zeros(len(paths), 3, SIDE, SIDE), np.ones((len(paths), 2))
    for row, path in enumerate(paths):
        with suppress(UnreadableImage):  # It was moved after it was read, and counts as blank.
            content = file_bytes(path)
            images[row], sizes[row] = decode(content, (SIDE, SIDE)), upright_size(content)
    width, height = np.hsplit(np.log(sizes), 2)
    return of_pixels(images.numpy()) | {"size": width + height, "shape": width - height}
