"""Recognise small images that were flattened into rows."""

import re
from collections.abc import Iterable

import numpy as np

from cmbrl.inputs.dataset import Array

MIN_PIXELS = 129
MIN_SIDE = 6
MAX_RATIO = 0.9
"""The mean squared difference of neighbouring pixels, as a share of that of distant ones."""
SAMPLED_ROWS = 1_000
_PIXEL_NAME = r"(?:pix[a-z]*|px|col|column|feature|[fpvx])?[\W_]*[0-9]+(?:[x_][0-9]+)?"


def may_name_pixels(names: Iterable[str]) -> bool:
    """Whether the names give only a position, as pixel7, x7 and 3x4 do, and q7 and rs7 do not."""
    return all(re.fullmatch(_PIXEL_NAME, name, re.IGNORECASE) for name in names)


def looks_like_pixels(values: Array, positions: list[int] | None = None) -> bool:
    """Whether there are many columns, from 0 to 1 or bytes, that are the cells of a grid.

    In an image of width w, a pixel is much more like those 1, w - 1, w and w + 1 columns on, which
    are its neighbours, than like the one w / 2 on. Items of a questionnaire, genotypes and spectra
    are correlated too, but not in that pattern. `positions` are the columns' places in the row, if
    some were left out.
    """
    sample = values[:: max(len(values) // SAMPLED_ROWS, 1)].astype(float)
    if sample.shape[1] < MIN_PIXELS or not sample.min() >= 0:
        return False
    are_bytes = 128 <= sample.max() <= 255 and not (sample % 1).any()
    if sample.max() > 1 and not are_bytes:
        return False
    distance = _variogram(sample, positions or list(range(sample.shape[1])))
    width = np.arange(MIN_SIDE, len(distance) // MIN_SIDE + 1)
    diagonal = np.minimum(distance[width - 1], distance[width + 1])
    near = np.maximum(distance[1], np.maximum(distance[width], diagonal))
    return bool((near < MAX_RATIO * distance[width // 2]).any())


def _variogram(sample: Array, positions: list[int]) -> Array:
    """Compute, for each k, half the mean squared difference of centred columns that are k apart."""
    count = max(positions) + 1
    power, centred = np.zeros(count + 1), np.zeros(count)
    for row in sample - sample.mean(0):
        centred[positions] = row
        power += np.abs(np.fft.rfft(centred, 2 * count)) ** 2
    covariance = np.fft.irfft(power)[:count] / np.arange(count, 0, -1) / len(sample)
    return np.asarray(covariance[0] - covariance)
