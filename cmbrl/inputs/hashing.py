"""Compare data by its content: find the copies of a row, and give a data set a checksum."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array, Dataset, ImageFiles
from cmbrl.inputs.tables.identifiers import is_identifier, is_row_number
from cmbrl.io.arrays import is_sparse
from cmbrl.io.cells import Names
from cmbrl.params.schema import DataParams
from cmbrl.utils.privacy import MIN_PEOPLE

CHANCE_MATCHES = 0.1
"""Equal rows are copies if fewer than this many such pairs are expected by chance."""
COMMON_SHARE = 0.01
"""A row that makes up more than this share of the data is a common pattern, and not a copy."""


def copy_numbers(dataset: Dataset, seen: Array, params: DataParams, numeric: bool) -> Array:
    """Give a row and its copies the same number. A row without copies gets -1.

    Two patients may well give the same three answers, but not the same six measurements, text or
    image. Only the `seen` rows decide which is which. A `numeric` label counts as a measurement.
    """
    x = dataset.x
    if isinstance(x, pd.DataFrame):
        x = _without_identifiers(x, dataset.ignored, seen)
    label = [dataset.y] if numeric else []
    key = _number_rows([_row_hashes(x), *label])
    size = np.bincount(key[seen], minlength=key.max() + 1)
    limit = max(MIN_PEOPLE - 1, COMMON_SHARE * len(seen))
    is_copied = (np.bincount(key) > 1) & (size > 0) & (size <= limit)
    if is_copied.any() and not (isinstance(x, ImageFiles) or params.text):
        log_chance = _log_chance_of_match(x, label, seen, size[key[seen]])
        is_copied[key[seen][log_chance > np.log(CHANCE_MATCHES / len(seen) ** 2)]] = False
    return np.where(is_copied[key], key, -1)


def _without_identifiers(table: pd.DataFrame, ignored: Sequence[str], seen: Array) -> pd.DataFrame:
    """Drop the columns that the model does not read, since a copy may differ in them."""
    table = table.rename(columns=str)
    table = table.drop(columns=list(map(Names("column", table.columns).find, ignored)))
    kept = []
    for position, (_, cells) in enumerate(table.items()):
        with suppress(TypeError, InputError):  # Lists and binary data, which no reader takes.
            hash(tuple(cells.iloc[:100]))
            is_count = cells.dtype.kind in "iu" and is_row_number(cells.iloc[seen].dropna())
            if not is_count and not is_identifier(cells.iloc[seen[:10_000]]):
                kept.append(position)
    return table.iloc[:, kept]


def _number_rows(columns: Sequence[Any]) -> Array:
    """Give rows the same number if they agree in all these columns."""
    key = np.zeros(len(columns[0]), dtype=np.int64)
    for values in columns:
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        key, rows = pd.factorize(key * len(distinct) + codes)
        if len(rows) == len(key):
            break
    return key


def _row_hashes(x: Any) -> Array:
    if isinstance(x, pd.DataFrame):
        return _number_rows([np.zeros(len(x)), *_columns(x)])  # There may be no column.
    if isinstance(x, ImageFiles):
        contents = _file_contents(x)
    elif is_sparse(x):
        x = x.sorted_indices()
        spans = map(slice, x.indptr[:-1], x.indptr[1:])
        contents = (x.indices[span].tobytes() + x.data[span].tobytes() for span in spans)
    else:
        contents = (row.tobytes() for row in x)
    return np.array([hashlib.sha256(content).digest() for content in contents], dtype=object)


def _file_contents(x: ImageFiles) -> Iterator[bytes]:
    from cmbrl.inputs.images.decode import ImageLoader  # Only images need Pillow.

    loader = ImageLoader(list(x.paths))
    return (loader.content(row) or b"" for row in range(len(x)))


def _columns(x: Any) -> list[Any]:
    if isinstance(x, pd.DataFrame):
        return [cells for _, cells in x.items()]
    return list(x.reshape(len(x), -1).T)


def _log_chance_of_match(x: Any, label: list[Array], seen: Array, size: Array) -> Array:
    """Estimate the log probability that a new row equals each seen one, for independent columns.

    `size` counts each row and its copies. They are left out of the frequencies of its values.
    """

    def log_share(count: Array, size: Array) -> Array:
        return np.log((count - size + CHANCE_MATCHES) / len(seen))

    found = np.zeros(len(seen))
    if is_sparse(x):
        filled = x[seen].tocoo()
        cell = _number_rows([filled.col, filled.data])
        found += np.bincount(
            filled.row, log_share(np.bincount(cell)[cell], size[filled.row]), len(seen)
        )
    dense = [] if is_sparse(x) else _columns(x)
    for values in [*dense, *label]:
        cell = _number_rows([values])[seen]
        found += log_share(np.bincount(cell)[cell], size)
    return found


def digest_of(dataset: Dataset) -> str:
    """Compute a checksum of a data set's content, wherever its files are."""
    digest = hashlib.sha256(repr((dataset.periods, dataset.positive)).encode())
    for name in ("x", "y", "domain", "group", "weight", "subgroups", "nuisance"):
        for piece in _content(getattr(dataset, name)):
            digest.update(hashlib.sha256(piece).digest())
    return digest.hexdigest()


def _content(values: Any) -> Iterator[bytes | memoryview]:
    if isinstance(values, ImageFiles):
        yield repr(values.column).encode()
        yield from _file_contents(values)
    elif isinstance(values, pd.DataFrame):
        yield repr(values.attrs).encode()
        for name, column in values.items():
            yield repr((name, column.dtype.name)).encode()
            rounded = column.dtype.kind in "iu" and column.hasnans  # It would become floats.
            yield from _content(column.to_numpy(object if rounded else None))
    else:
        values = np.ascontiguousarray(values)
        yield repr((values.shape, values.dtype.name)).encode()
        yield values.data if values.dtype.kind in "biuf" else repr(values.tolist()).encode()
