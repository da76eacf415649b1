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
from cmbrl.inputs.dataset import Dataset, ImageFiles
from cmbrl.inputs.images.folders import IMAGE_SUFFIXES
from cmbrl.inputs.roles import read_values
from cmbrl.io.arrays import as_scalars, from_other_libraries
from cmbrl.io.cells import Names, as_text, quote_first
from cmbrl.io.files import SUFFIXES, is_table, read_table
from cmbrl.io.numbers import TableMarks
from cmbrl.params.concepts import Concept, Words, is_concept
from cmbrl.params.schema import DataParams


def is_latent_name(name: str) -> bool:
    """Recognise z3, and z3@a1b2c3."""
    return re.fullmatch(r"z[0-9]+(@[0-9a-f]+)?", name.strip(), re.IGNORECASE) is not None


def is_file_name(name: str) -> bool:
    """Whether a nuisance's name is that of a table file."""
    return not is_concept(name) and is_table(Path(name).expanduser())


def nuisance_columns(names: Iterable[str], known: Iterable[str], kind: str = "column") -> list[str]:
    """Find the names among the `known` columns. Those of other kinds are skipped."""
    columns = Names(kind, known)
    found = []
    for name in names:
        if (column := columns.get(name)) is not None:
            found.append(column)
        elif is_latent_name(name) or is_file_name(name) or is_concept(name):
            continue
        elif Path(name).suffix.lower() in SUFFIXES:
            raise InputError(f"There is no file {name}, which data.nuisance names.")
        elif columns.known:
            raise unknown_name(kind, name, columns.known)
        else:
            raise InputError(
                f"This data has no columns, so the nuisance {name!r} must be a concept, such as "
                f"{'concept:' + name!r}, a latent, such as z3, or a CSV of image paths and values."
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
        values = read_values(table[name], marks, notes, name in coded)
        if values.dtype.kind == "f" and (np.abs(values) >= 2**53).any():
            # Repeated serial numbers stay text if floats would merge some of them.
            text = table[name].astype(object).map(str).str.strip().mask(np.isnan(values))
            if pd.Series(values).nunique() < text.nunique() <= text.count() / 2:
                values = text.to_numpy(object, True, np.nan)
        found[name] = pd.Series(values, dtype=values.dtype)
    return pd.DataFrame(found) if found else None


def split_nuisance(argument: Any, x: Any) -> tuple[list[str], Any]:
    """Part the argument `nuisance` of `fit` into names for data.nuisance, and values by row.

    >>> split_nuisance([Words("he", "she"), "sex"], pd.DataFrame(columns=["sex"]))
    (['words:he,she', 'sex'], None)
    """
    if isinstance(argument, str | Concept | Words):
        return [str(argument)], None
    if not isinstance(argument, list | tuple):
        return [], argument
    columns = set(map(str, getattr(x, "columns", ())))

    def is_name(item: Any) -> bool:
        is_text = isinstance(item, str | Concept | Words)
        return is_text and (is_concept(item) or str(item) in columns or is_latent_name(str(item)))

    names = [str(item) for item in argument if is_name(item)]
    values = [item for item in argument if not is_name(item)]
    if not names or len(set(names)) < len(names) or any(map(np.isscalar, values)):
        if any(isinstance(item, Concept | Words) for item in argument):
            raise InputError("nuisance repeats a concept, or lists one beside an unknown name.")
        return [], argument
    if len(values) > 1:
        raise InputError("nuisance may list one set of values. Join several in a data frame.")
    return names, next(iter(values), None)


def with_given_nuisances(dataset: Dataset, params: DataParams, argument: Any) -> Dataset:
    """Add the nuisances of `fit`: what data.nuisance names, and its argument `nuisance`.

    A column of X that is named so is then no feature.
    """
    table = pd.DataFrame(dataset.x if isinstance(dataset.x, pd.DataFrame) else None)
    if names := nuisance_columns(params.nuisance, map(str, table.columns)):
        table = table.rename(columns=str).reset_index(drop=True)
        known = read_nuisance(table, names, params.categorical, dataset.notes)
        dataset = replace(dataset, nuisance=known, ignored=(*dataset.ignored, *names))
    if argument is not None:
        dataset = _with_nuisance(dataset, read_by_row(argument, len(dataset.y), "nuisance", []))
    return with_nuisance_files(dataset, params)


def read_by_row(values: Any, rows: int, what: str, codes: Sequence[str]) -> pd.DataFrame | None:
    """Read the argument named `what`: a value for each row, or a frame with several columns."""
    values = from_other_libraries(values)
    if isinstance(values, pd.Series | pd.Categorical):
        values = pd.Series(values)
        values = values.to_frame(what if values.name in (None, "") else values.name)
    elif not isinstance(values, pd.DataFrame):
        cells = values if isinstance(values, np.ndarray) else np.array(values, dtype=object)
        if cells.ndim not in (1, 2):
            raise InputError(f"{what} needs a value for each row, or a data frame of several.")
        values = pd.DataFrame(cells)
        numbered = [f"{what} {number + 1}" for number in values.columns]
        values.columns = [what] if len(numbered) == 1 else numbered
    if len(values) != rows:
        raise InputError(f"X has {rows:,} rows, and {what} {len(values):,}.")
    table = values.rename(columns=str).reset_index(drop=True)
    if table.columns.has_duplicates:
        raise InputError(f"Two columns of {what} have the same name. Rename one.")
    for name in table.columns[table.dtypes == "object"]:
        as_scalars(table[name].to_numpy(), what)
    return read_nuisance(table, list(table.columns), codes, [])


def _with_nuisance(dataset: Dataset, more: pd.DataFrame | None) -> Dataset:
    """Add more nuisances to those that a data set has."""
    if dataset.nuisance is not None:
        more = pd.concat([dataset.nuisance.reset_index(drop=True), more], axis=1)
        if len(twice := more.columns[more.columns.duplicated()]):
            raise InputError(f"The nuisance {twice[0]!r} is given twice. Rename one.")
    return replace(dataset, nuisance=more)


def with_nuisance_files(dataset: Dataset, params: DataParams) -> Dataset:
    """Add the values in each file that data.nuisance names to the images that it lists."""
    for name in filter(is_file_name, dict.fromkeys(params.nuisance)):
        if not isinstance(dataset.x, ImageFiles):
            raise InputError(
                f"The nuisance {name} is a file, which serves only for images. Name a column."
            )
        found = _read_image_nuisances(Path(name).expanduser(), dataset.x, params, dataset.notes)
        dataset = _with_nuisance(dataset, found)
    return dataset


def _read_image_nuisances(
    path: Path, images: ImageFiles, params: DataParams, notes: list[str]
) -> pd.DataFrame:
    """Read a table of paths and values, and give a row for each of the images."""
    table = read_table(path, [], numeric=[], training_notes=notes)
    if any(name.lower().endswith(IMAGE_SUFFIXES) for name in table.columns):
        raise InputError(f"{path} needs a first line that names its columns, such as path,marked.")
    is_path = table.apply(lambda cells: as_text(cells).str.lower().str.endswith(IMAGE_SUFFIXES))
    column = is_path.sum().idxmax()
    names = [name for name in table.columns.drop(column) if not name.startswith("Unnamed: ")]
    values = read_nuisance(table, names, params.categorical, notes)
    if values is None or not is_path[column].any():
        raise InputError(f"{path} needs a column of image paths, and a column of their values.")
    cells, own = as_text(table[column]).dropna(), list(map(os.path.realpath, images.paths))
    listed = _resolve_paths(cells, images, own, path, params)
    by_image = values.set_axis(table.index).groupby(listed)
    if len(twice := listed[listed.map(by_image.nunique().max(axis=1)) > 1]):
        raise InputError(f"{path} gives two values to the image {cells[twice.index[0]]!r}.")
    if others := len(set(listed).difference(own)):
        notes.append(f"{path.name} lists {others:,} images that are not among the rows.")
    found = by_image.first().reindex(own).reset_index(drop=True)
    return found.astype(values.dtypes).where(found.notna(), np.nan)


def _resolve_paths(
    cells: pd.Series, images: ImageFiles, own: list[str], path: Path, params: DataParams
) -> pd.Series:
    """Resolve relative paths from the folder in which most of them are among the images."""
    source, copy = Path(params.source).expanduser(), Path(params.folder or ".").expanduser()
    common = os.path.commonpath([os.path.dirname(os.path.abspath(p)) for p in images.paths])
    folders = [path.parent, source.parent if source.is_file() else source, copy, Path(common)]
    folders = list(dict.fromkeys([*folders, Path()]))
    readings = [
        pd.Series(ImageFiles.from_column(cells, folder).paths, cells.index).map(os.path.realpath)
        for folder in folders
    ]
    found = max(readings, key=lambda paths: paths.isin(own).sum())
    if len(absent := cells[~found.map(os.path.isfile)]) or not found.isin(own).any():
        raise InputError(
            f"{quote_first(absent if len(absent) else cells)} of {path} is not among the images. "
            f"Paths are absolute, or start at one of {listing(folders)}."
        )
    return found
