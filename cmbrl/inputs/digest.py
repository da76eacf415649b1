"""A checksum of a data set's content. The place of its files does not count."""

import hashlib
from collections.abc import Iterator

import numpy as np
import pandas as pd

from cmbrl.inputs.dataset import Dataset, ImageFiles, Inputs
from cmbrl.inputs.images.decode import UnreadableImage, file_bytes


def digest_of(dataset: Dataset) -> str:
    digest = hashlib.sha256(repr((dataset.periods, dataset.positive)).encode())
    beside = dataset.weight, dataset.subgroups, dataset.nuisance
    for part in (dataset.x, dataset.y, dataset.domain, dataset.group, *beside):
        for piece in _pieces(part):
            digest.update(hashlib.sha256(piece).digest())
    return digest.hexdigest()


def _pieces(values: Inputs | None) -> Iterator[bytes | memoryview]:
    if values is None:
        yield b""
    elif isinstance(values, ImageFiles):
        yield repr(values.column).encode()
        for path in values.paths:
            try:
                yield file_bytes(path)
            except UnreadableImage:
                yield b""
    elif isinstance(values, pd.DataFrame):
        yield repr(values.attrs).encode()
        for name, column in values.items():
            yield repr((name, column.dtype.name)).encode()
            rounded = column.dtype.kind in "iu" and column.hasnans  # It would become floats.
            yield from _pieces(column.to_numpy(object if rounded else None))
    else:
        yield repr((values.shape, values.dtype.name)).encode()
        if values.dtype.kind in "biuf":
            yield np.ascontiguousarray(values).data
        else:
            yield repr(values.tolist()).encode()
