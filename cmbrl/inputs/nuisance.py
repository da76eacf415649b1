"""Read the nuisances that the user names: columns, an argument, or a file about images.

A nuisance is a column of floats or of categories, with NaN where it is unknown.
"""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cmbrl.errors import InputError, listing, unknown_name
from cmbrl.inputs.dataset import Array, Dataset, ImageFiles
from cmbrl.inputs.images.folders import LISTED_SUFFIXES
from cmbrl.inputs.roles import read_values
from cmbrl.io.arrays import as_scalars, from_other_libraries
from cmbrl.io.cells import Names, as_text, quote_first
from cmbrl.io.files import SUFFIXES, is_table, read_table
from cmbrl.io.numbers import TableMarks
from cmbrl.params.schema import DataParams


def is_latent_name(name: str) -> bool:
    """Recognise z3, and z3@a1b2c3."""
    return re.fullmatch(r"z[0-9]+(@[0-9a-f]+)?", name.strip(), re.IGNORECASE) is not None


def is_file_name(name: str) -> bool:
    """Whether a nuisance's name is that of a table file."""
    return is_table(Path(name).expanduser())


def nuisance_columns(names: Iterable[str], known: Iterable[str], kind: str = "column") -> list[str]:
    """Find the names among the `known` columns. Those of latents and files are skipped."""
    columns = Names(kind, known)
    found = []
    for name in names:
        if (column := columns.get(name)) is not None:
            found.append(column)
        elif is_latent_name(name) or is_file_name(name):
            continue
        elif Path(name).suffix.lower() in SUFFIXES:
            raise InputError(f"There is no file {name}, which data.nuisance names.")
        elif columns.known:
            raise unknown_name(kind, name, columns.known)
        else:
            raise InputError(
                f"This data has no columns, so the nuisance {name!r} must be a latent, such as z3, "
                "or a CSV file of image paths and values."
            )
    return list(dict.fromkeys(found))


def read_nuisance(
    table: pd.DataFrame, names: Sequence[str], codes: Sequence[str], notes: list[str]
) -> pd.DataFrame | None:
    """Read those columns of a table. The numbers of `codes` are categories."""
    marks = TableMarks(table)
    coded = set(map(Names("column", names).get, codes))
    found = {}
    for name in names:
        values = _with_every_digit(
            table[name], read_values(table[name], marks, notes, name in coded)
        )
        found[name] = pd.Series(values, dtype=values.dtype)
    return pd.DataFrame(found) if found else None


def _with_every_digit(cells: pd.Series, values: Array) -> Array:
    """Keep repeated serial numbers as text if floats would merge some of them."""
    if values.dtype.kind != "f" or not (np.abs(values) >= 2**53).any():
        return values
    text = cells.astype(object).map(lambda cell: str(cell).strip()).mask(np.isnan(values))
    are_merged = pd.Series(values).nunique() < text.nunique() <= text.count() / 2
    return text.to_numpy(object, True, np.nan) if are_merged else values


def given_nuisance(values: Any, rows: int) -> pd.DataFrame | None:
    """Read the argument `nuisance`: a value for each row, or a frame with a column for each."""
    values = from_other_libraries(values)
    if isinstance(values, pd.Series | pd.Categorical):
        values = pd.Series(values)
        values = values.to_frame("nuisance" if values.name in (None, "") else values.name)
    elif not isinstance(values, pd.DataFrame):
        cells = values if isinstance(values, np.ndarray) else np.array(values, dtype=object)
        if cells.ndim not in (1, 2):
            raise InputError(
                "nuisance needs a value for each row. To name a column or a latent, use "
                "params={'data.nuisance': [NAME]}."
            )
        values = pd.DataFrame(cells)
        numbered = [f"nuisance {number + 1}" for number in values.columns]
        values.columns = ["nuisance"] if len(numbered) == 1 else numbered
    if len(values) != rows:
        raise InputError(f"X has {rows:,} rows, and nuisance {len(values):,}.")
    table = values.rename(columns=str).reset_index(drop=True)
    if table.columns.has_duplicates:
        raise InputError("Two columns of nuisance have the same name. Rename one.")
    for name in table.columns[table.dtypes == "object"]:
        as_scalars(table[name].to_numpy(), "nuisance")
    return read_nuisance(table, list(table.columns), [], [])


def with_nuisance(dataset: Dataset, more: pd.DataFrame | None) -> Dataset:
    """Add more nuisances to those that a data set has."""
    if more is None:
        return dataset
    if dataset.nuisance is None:
        return replace(dataset, nuisance=more)
    if len(twice := dataset.nuisance.columns.intersection(more.columns)):
        raise InputError(f"The nuisance {twice[0]!r} is given twice. Rename one.")
    both = pd.concat([dataset.nuisance.reset_index(drop=True), more], axis=1)
    return replace(dataset, nuisance=both)


def with_nuisance_files(dataset: Dataset, params: DataParams) -> Dataset:
    """Add the values in each file that data.nuisance names to the images that it lists."""
    for name in filter(is_file_name, dict.fromkeys(params.nuisance)):
        if not isinstance(dataset.x, ImageFiles):
            raise InputError(
                f"The nuisance {name} is a file, which serves only for images. Name a column."
            )
        notes = list(dataset.notes)
        found = _read_image_nuisances(Path(name).expanduser(), dataset.x, params, notes)
        dataset = with_nuisance(replace(dataset, notes=notes), found)
    return dataset


def _read_image_nuisances(
    path: Path, images: ImageFiles, params: DataParams, notes: list[str]
) -> pd.DataFrame:
    """Read a table of paths and values, and give a row for each of the images."""
    table = read_table(path, [], numeric=[], training_notes=notes)
    if any(Path(name).suffix.lower() in LISTED_SUFFIXES for name in table.columns):
        raise InputError(f"{path} needs a first line that names its columns, such as path,marked.")
    column = max(table.columns, key=lambda name: _count_images(table[name]))
    names = [name for name in table.columns.drop(column) if not name.startswith("Unnamed: ")]
    if not (names and _count_images(table[column])):
        raise InputError(f"{path} needs a column of image paths, and a column of their values.")
    cells = as_text(table[column])
    values = read_nuisance(table, names, params.categorical, notes)
    assert values is not None
    own = list(map(os.path.realpath, images.paths))
    listed = _resolve_paths(cells.dropna(), _start_folders(path, images, params), set(own), path)
    by_image = values.set_axis(table.index).groupby(listed)
    if len(twice := listed[listed.map(by_image.nunique().max(axis=1)) > 1]):
        raise InputError(f"{path} gives two values to the image {cells[twice.index[0]]!r}.")
    if others := len(set(listed).difference(own)):
        notes.append(f"{path.name} lists {others:,} images that are not among the rows.")
    found = by_image.first().reindex(own).reset_index(drop=True)
    return found.astype(values.dtypes).where(found.notna(), np.nan)


def _count_images(cells: pd.Series) -> int:
    return int(as_text(cells).str.lower().str.endswith(tuple(LISTED_SUFFIXES)).sum())


def _start_folders(path: Path, images: ImageFiles, params: DataParams) -> list[Path]:
    """List the folders at which relative paths in that file may start."""
    source = Path(params.source).expanduser()
    folders = [path.parent, source.parent if source.is_file() else source]
    if params.folder:
        folders.append(Path(params.folder).expanduser())
    common = os.path.commonpath([os.path.dirname(os.path.abspath(p)) for p in images.paths])
    return list(dict.fromkeys([*folders, Path(common)]))


def _resolve_paths(
    cells: pd.Series, folders: list[Path], images: set[str], path: Path
) -> pd.Series:
    """Resolve relative paths from the folder in which most of them are among the images."""
    readings = [
        pd.Series(ImageFiles.from_column(cells, folder).paths, cells.index).map(os.path.realpath)
        for folder in [*folders, Path()]
    ]
    found = max(readings, key=lambda paths: paths.isin(images).sum())
    if len(absent := cells[~found.map(os.path.isfile)]) or not found.isin(images).any():
        raise InputError(
            f"{quote_first(absent if len(absent) else cells)} of {path} is not among the images. "
            f"Paths are absolute, or start at one of {listing(folders)}."
        )
    return found
