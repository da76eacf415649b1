"""Load what `data.source` names: a benchmark, a folder of images, a table, an .npz or a loader."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cmbrl.datasets import celeba, mnist, photographs, synthetic
from cmbrl.errors import InputError, listing, nearest_name, unknown_name
from cmbrl.inputs import nuisance
from cmbrl.inputs.dataset import Dataset, ImageFiles, with_checked_weights
from cmbrl.inputs.images.folders import folder_dataset
from cmbrl.inputs.periods import category_order, with_periods
from cmbrl.inputs.roles import one_spelling, read_labels, read_numbers, subgroups_in
from cmbrl.inputs.target import last_category
from cmbrl.io.arrays import as_scalars, checked_arrays, from_other_libraries, read_arrays
from cmbrl.io.cells import MISSING, Names, as_text, keys_of
from cmbrl.io.files import SUFFIXES, is_table, read_table
from cmbrl.io.numbers import TableMarks
from cmbrl.params.concepts import is_concept
from cmbrl.params.schema import BENCHMARKS, DataParams
from cmbrl.utils.plugins import import_object, is_import_path, one_line

TABLE_OPTIONS = ("target", "domain", "group", "drop", "categorical", "text", "keep", "image_column")
DEFAULT_ROWS = {"cmnist": 50_000, "scm": 50_000, "celeba": 5_000}
SETTINGS = {"cmnist": ("packaged", "full", "three-class"), "scm": synthetic.VARIANTS}


def load_dataset(params: DataParams, seed: int, by: Sequence[str] = ()) -> Dataset:
    """Load what data.source names, with the subgroups of the columns `by`.

    The seed matters only to a benchmark that draws its rows.
    """
    return nuisance.with_nuisance_files(_load(params, seed, by), params)


def _load(params: DataParams, seed: int, by: Sequence[str]) -> Dataset:
    path = Path(params.source).expanduser()
    named = params.source in BENCHMARKS
    if is_loader(params.source):
        return from_table(*_call_loader(params), by, [])
    if not named and (params.folder, params.setting, params.rows) != (None, None, "auto"):
        raise InputError(
            f"data.folder, data.setting and data.rows are for a benchmark, and {params.source} "
            "is not one."
        )
    if is_table(path):
        notes: list[str] = []
        return from_table(open_table(path, params, notes), None, params, by, notes)
    if not named and not path.exists():
        siblings = [str(entry) for entry in path.parent.glob("*")]
        raise InputError(
            f"There is no file, folder or benchmark {params.source!r}."
            f"{nearest_name(params.source, [*BENCHMARKS, *siblings])}"
        )
    if path.is_file() and path.suffix.lower() != ".npz":
        raise InputError(f"Cannot read {path}. Save it as one of {listing([*SUFFIXES, '.npz'])}.")
    for option in TABLE_OPTIONS:
        if getattr(params, option):
            raise InputError(f"data.{option} names a column, and {params.source} is not a table.")
    if not named and path.is_file():
        return _from_npz(path, params, by)
    if params.weight is not None:
        raise InputError(f"data.weight names a column, and {params.source} is not a table.")
    if params.source != "celeba":
        nuisance.nuisance_columns(params.nuisance, [])
    return _benchmark(params, seed) if named else with_periods(folder_dataset(path), params)


def is_loader(source: str) -> bool:
    """Whether data.source is `package.module:name`, and no file of that name."""
    return is_import_path(source) and not Path(source).exists()


def open_table(path: Path, params: DataParams, notes: list[str]) -> pd.DataFrame:
    roles = _roles(params)
    verbatim = [*roles, *params.drop, *params.categorical, *params.text, *params.nuisance]
    return read_table(path, roles, verbatim=verbatim, training_notes=notes)


def _call_loader(params: DataParams) -> tuple[pd.DataFrame, Any, DataParams]:
    """Call the user's function, with data.folder, data.setting and data.rows if they are set."""
    options = {name: getattr(params, name) for name in ("folder", "setting", "rows")}
    options = {name: own for name, own in options.items() if own != getattr(DataParams(), name)}
    load = import_object(params.source)
    try:
        found = from_other_libraries(load(**options))
    except Exception as error:
        raise InputError(f"The loader {params.source} failed: {one_line(error)}.") from error
    if isinstance(found, pd.DataFrame):
        return found.rename(columns=str).reset_index(drop=True), None, params
    if not (isinstance(found, Mapping) and {"x", "y"} <= set(found)):
        raise InputError(
            f"The loader {params.source} must return a data frame, or a dict of x and y."
        )
    arrays = {name: np.asarray(from_other_libraries(own)) for name, own in found.items()}
    return as_table(checked_arrays(arrays, params.source), params)


def as_table(arrays: dict[str, Any], params: DataParams) -> tuple[pd.DataFrame, Any, DataParams]:
    """Part x from the other arrays, which become a table whose y, domain and group are named."""
    table = pd.DataFrame({name: values for name, values in arrays.items() if name != "x"})
    target, domain, group = (name if name in arrays else None for name in ("y", "domain", "group"))
    return table, arrays["x"], replace(params, target=target, domain=domain, group=group)


def _roles(params: DataParams) -> list[str]:
    """List the columns that are named as the label, domain, group, weight and image."""
    given = [params.target, params.domain, params.group, params.weight, params.image_column]
    return [name for name in given if name is not None]


def _from_npz(path: Path, params: DataParams, by: Sequence[str]) -> Dataset:
    """Read x, and the other arrays as a table: y, any domain and group, and those named."""
    kinds = nuisance.is_latent_name, nuisance.is_file_name, is_concept
    others = [name for name in params.nuisance if any(is_kind(name) for is_kind in kinds)]
    named = [name for name in (*by, *_roles(params), *params.nuisance) if name not in others]
    arrays = read_arrays(path, ["x", "y", *named], ["domain", "group", *others])
    return from_table(*as_table(arrays, params), by, [])


def from_table(
    table: pd.DataFrame, array: Any, params: DataParams, by: Sequence[str], notes: list[str]
) -> Dataset:
    """Read each column for the part that it plays. An `array` takes the place of the features."""
    if params.target is None:
        raise InputError(f"Name the column to predict with --target: {listing(table.columns)}.")
    columns, marks = Names("column", table.columns), TableMarks(table)
    roles = list(map(columns.find, _roles(params)))
    nuisances = nuisance.nuisance_columns(params.nuisance, table.columns)
    unread = [*roles, *map(columns.find, params.drop), *nuisances]
    used = {columns.find(name) for name in (*params.text, *params.keep)}
    twice = {name for name in roles if roles.count(name) > 1} | used.intersection(unread)
    if twice := twice | {roles[0]}.intersection(nuisances):
        raise InputError(f"One column cannot play two parts: {listing(sorted(twice))}.")

    def column(name: str) -> pd.Series:
        values = table[columns.find(name)]
        if values.dtype == object:
            as_scalars(values.to_numpy(), f"The column {name!r}")
        return values

    x = table.drop(columns=unread) if array is None else array
    if params.image_column is not None:
        folder = Path(params.folder or Path(params.source).parent).expanduser()
        x = ImageFiles.from_column(as_text(column(params.image_column)), folder)
    y = read_labels(column(params.target), params.task, marks, notes)
    dataset = Dataset(x, y, notes=notes, positive=last_category(column(params.target)))
    if params.domain is not None:
        # NA may be North America or Namibia.
        cells = as_text(column(params.domain), [word for word in MISSING if word != "na"])
        domain = one_spelling(cells, notes).to_numpy(object)
        if "NA" in set(domain):
            notes.append("'NA' is read as the name of a domain, not as a missing one.")
        periods = category_order(column(params.domain), domain)
        dataset = replace(dataset, domain=domain, periods=periods)
    if params.group is not None:
        dataset = replace(dataset, group=keys_of(as_text(column(params.group))).to_numpy(object))
    if params.weight is not None:
        dataset = replace(dataset, weight=read_numbers(column(params.weight), marks))
    known = nuisance.read_nuisance(table, nuisances, params.categorical, notes)

    # Until they are cut, the subgroups are the table itself, so that it loses the same rows.
    dataset = replace(dataset, nuisance=known, subgroups=table if by else table[[]])
    dataset = dataset.skipping(pd.isna(y), "without a label")
    if dataset.domain is not None:
        dataset = dataset.skipping(pd.isna(dataset.domain), "without a domain")
    lines = pd.DataFrame(dataset.subgroups).index
    dataset = with_checked_weights(dataset, f"The weight {params.weight!r}", lines)
    dataset = with_periods(dataset, params)
    subgroups = subgroups_in(dataset.subgroups, by, [*params.categorical, params.domain or ""])
    if params.domain is not None and (name := columns.find(params.domain)) in subgroups:
        subgroups[name] = pd.Categorical(dataset.domain)
    return replace(dataset, subgroups=subgroups if by else None)


def _benchmark(params: DataParams, seed: int) -> Dataset:
    """Load a benchmark by its name, with data.folder, data.setting and data.rows."""
    name, setting = params.source, params.setting
    folder = None if params.folder is None else Path(params.folder).expanduser()
    if folder is not None and not folder.is_dir():
        raise InputError(f"There is no folder {folder}, which data.folder names.")
    if folder is None and name in ("pacs", "vlcs", "celeba") and Path(name).is_dir():
        folder = Path(name)  # The user's copy, in the working directory.
    if name not in DEFAULT_ROWS:
        if setting is not None or params.rows != "auto":
            raise InputError(f"{name} is used whole, so it takes no data.setting or data.rows.")
        return photographs.pacs(folder) if name == "pacs" else photographs.vlcs(folder)
    rows = DEFAULT_ROWS[name] if params.rows == "auto" else params.rows
    if name == "celeba":
        return celeba.celeba(folder, setting or celeba.CONTROL, rows, seed, params.nuisance)
    if setting not in (None, *SETTINGS[name]):
        raise unknown_name(f"setting of {name}", str(setting), SETTINGS[name])
    if name == "scm":
        return synthetic.structural_model(rows, seed, setting or "strong")
    if setting == "three-class":
        return mnist.colored_mnist(rows, seed, 3, mnist.THREE_CLASS_NOISE)
    if setting == "full" or (setting is None and folder):
        return mnist.full_colored_mnist(folder, rows, seed)
    return mnist.colored_mnist(rows, seed)
