"""Pass image files through a backbone. Memory holds the features and two batches of images."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from cmbrl.inputs.cache import FeatureCache
from cmbrl.inputs.images.backbone import Backbone
from cmbrl.inputs.images.decode import (
    DECODING,
    Size,
    UnreadableImage,
    decode,
    file_bytes,
    has_more_pages,
    open_image,
)
from cmbrl.utils.progress import progress

T = TypeVar("T")
R = TypeVar("R")

SIZED_IMAGES = 50
BATCH_IMAGES = {"cpu": 16, "cuda": 128}


class Features(NamedTuple):
    values: Tensor
    """A row per file. That of an unreadable one is zero."""
    problems: dict[int, str]
    """Why each unreadable row is so."""
    stacks: set[int]
    """The rows whose file has more pages than the first, which is the one read."""


def in_background(work: Callable[[T], R], batches: Iterable[Sequence[T]]) -> Iterator[list[R]]:
    """Map `work` over each batch in threads, one batch ahead of the consumer."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        ahead = None
        for batch in batches:
            current, ahead = ahead, pool.map(work, batch)
            if current is not None:
                yield list(current)
        if ahead is not None:
            yield list(ahead)


def _content(path: str, row: int, found: Features) -> bytes:
    content = file_bytes(path)
    if has_more_pages(content):
        found.stacks.add(row)
    return content


def _decoded(
    paths: Sequence[str], rows: Sequence[int], size: Size, batch: int, found: Features, version: int
) -> Iterator[tuple[list[int], Tensor]]:
    """Yield batches of readable images with their row numbers, and record the others in `found`."""

    def attempt(row: int) -> tuple[int, Tensor | None]:
        try:
            return row, decode(_content(paths[row], row, found), size, version)
        except UnreadableImage as error:
            found.problems[row] = str(error)
            return row, None

    batches = [rows[start : start + batch] for start in range(0, len(rows), batch)]
    for attempts in in_background(attempt, progress(batches, "Reading images", "batch")):
        images = {row: image for row, image in attempts if image is not None}
        if images:
            yield list(images), torch.stack(list(images.values()))


def typical_size(paths: Sequence[str], side: int) -> Size:
    """Find the median width and height of a sample, shrunk to fit that side."""
    sample = paths[:: max(len(paths) // SIZED_IMAGES, 1)]
    sizes = torch.tensor([open_image(file_bytes(path)).size for path in sample]).median(0).values
    width, height = (sizes * min(side / int(sizes.max()), 1)).round().clamp(min=1).int().tolist()
    return width, height


def raw_pixels(paths: Sequence[str], size: Size, version: int = DECODING) -> Features:
    found = Features(torch.zeros(len(paths), 3 * size[0] * size[1]), {}, set())
    for rows, images in _decoded(paths, range(len(paths)), size, 256, found, version):
        found.values[rows] = images.flatten(1)
    return found


@torch.no_grad()
def extract(
    paths: Sequence[str], backbone: Backbone, cache: FeatureCache, device: torch.device
) -> Features:
    backbone.to(device)
    found = Features(torch.zeros(len(paths), backbone.features), {}, set())
    missing: dict[int, bytes] = {}
    for row, path in enumerate(progress(paths, "Looking up features", "image")):
        try:
            key = hashlib.sha256(_content(path, row, found)).digest()
        except UnreadableImage as error:
            found.problems[row] = str(error)
            continue
        if (cached := cache.get(key)) is None:
            missing[row] = key
        else:
            found.values[row] = cached
    batch = BATCH_IMAGES[device.type]
    for rows, images in _decoded(
        paths, list(missing), backbone.size, batch, found, backbone.spec.decoding
    ):
        found.values[rows] = backbone(images.to(device)).cpu()
        cache.put({missing[row]: found.values[row] for row in rows})
    return found
