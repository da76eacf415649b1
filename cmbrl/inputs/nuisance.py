"""Read what the user says the model must not lean on: columns, or a table of images' values.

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
from cmbrl.inputs.conversion import as_scalars, from_other_libraries
from cmbrl.inputs.dataset import Array, Dataset, ImageFiles
from cmbrl.inputs.images.folders import LISTED_SUFFIXES
from cmbrl.inputs.names import Names
from cmbrl.inputs.tables import files
from cmbrl.inputs.tables.cells import as_text, first_cell
from cmbrl.inputs.tables.numbers import TableSpelling
from cmbrl.inputs.tables.values import read_values
from cmbrl.params.schema import DataParams


def is_latent_name(name: str) -> bool:
    """Recognise z3, and z3@a1b2c3."""
    return re.fullmatch(r"z[0-9]+(@[0-9a-f]+)?", name.strip(), re.IGNORECASE) is not None


def is_file_name(name: str) -> bool:
    return files.is_table(Path(name).expanduser())


def nuisance_columns(names: Iterable[str], known: Iterable[str], kind: str = "column") -> list[str]:
    """Spell as in `known` those of the names that are neither a latent nor a file."""
    columns, found = Names(kind, known), []
    for name in names:
        if (column := columns.get(name)) is not None:
            found.append(column)
        elif is_latent_name(name) or is_file_name(name):
            continue
        elif Path(name).suffix.lower() in files.SUFFIXES:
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
    spelling, coded = TableSpelling(table), set(map(Names("column", names).get, codes))
    found = {name: read_values(table[name], spelling, notes, name in coded) for name in names}
    found = {name: _with_every_digit(table[name], values) for name, values in found.items()}
    return _frame(found) if found else None


def _with_every_digit(cells: pd.Series, values: Array) -> Array:
    """Keep as text serial numbers that repeat, and are too long for a float to tell apart."""
    if values.dtype.kind != "f" or not (np.abs(values) >= 2**53).any():
        return values
    text = cells.astype(object).map(lambda cell: str(cell).strip()).mask(np.isnan(values))
    are_merged = pd.Series(values).nunique() < text.nunique() <= text.count() / 2
    return text.to_numpy(object, True, np.nan) if are_merged else values


def _frame(columns: dict[str, Array]) -> pd.DataFrame:
    return pd.DataFrame({name: pd.Series(own, dtype=own.dtype) for name, own in columns.items()})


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
    if more is None or dataset.nuisance is None:
        return dataset if more is None else replace(dataset, nuisance=more)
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
        source, notes = Path(params.source).expanduser(), list(dataset.notes)
        folders = [source.parent if source.is_file() else source]
        folders += [Path(params.folder).expanduser()] if params.folder else []
        found = _of_images(Path(name).expanduser(), dataset.x, folders, params, notes)
        dataset = with_nuisance(replace(dataset, notes=notes), found)
    return dataset


def _of_images(
    path: Path, images: ImageFiles, folders: list[Path], params: DataParams, notes: list[str]
) -> pd.DataFrame:
    table = files.read_table(path, [], numeric=[], training_notes=notes)
    if any(Path(name).suffix.lower() in LISTED_SUFFIXES for name in table.columns):
        raise InputError(f"{path} needs a first line that names its columns, such as path,marked.")
    column = max(table.columns, key=lambda name: _count_images(table[name]))
    names = [name for name in table.columns.drop(column) if not name.startswith("Unnamed: ")]
    if not (names and _count_images(table[column])):
        raise InputError(f"{path} needs a column of image paths, and a column of their values.")
    cells = as_text(table[column])
    values = read_nuisance(table, names, params.categorical, notes)
    assert values is not None
    own = [*map(os.path.realpath, images.paths)]
    common = Path(os.path.commonpath([os.path.dirname(os.path.abspath(p)) for p in images.paths]))
    listed = _located(cells.dropna(), [path.parent, *folders, common, Path()], set(own), path)
    by_image = values.set_axis(table.index).groupby(listed)
    if len(twice := listed[listed.map(by_image.nunique().max(axis=1)) > 1]):
        raise InputError(f"{path} gives two values to the image {cells[twice.index[0]]!r}.")
    if others := len(set(listed).difference(own)):
        notes.append(f"{path.name} lists {others:,} images that are not among the rows.")
    found = by_image.first().reindex(own)
    return _frame({name: found[name].to_numpy(values[name].dtype, True, np.nan) for name in names})


def _count_images(cells: pd.Series) -> int:
    return int(as_text(cells).str.lower().str.endswith(tuple(LISTED_SUFFIXES)).sum())


def _located(cells: pd.Series, folders: list[Path], images: set[str], path: Path) -> pd.Series:
    """Resolve relative paths from the folder in which most of them are among the images."""
    readings = [
        pd.Series(ImageFiles.from_column(cells, folder).paths, cells.index).map(os.path.realpath)
        for folder in dict.fromkeys(folders)
    ]
    found = max(readings, key=lambda paths: paths.isin(images).sum())
    if len(absent := cells[~found.map(os.path.isfile)]) or not found.isin(images).any():
        raise InputError(
            f"{first_cell(absent if len(absent) else cells)} of {path} is not among the images. "
            f"Paths are absolute, or start at one of {listing(dict.fromkeys(folders[:-1]))}."
        )
    return found
