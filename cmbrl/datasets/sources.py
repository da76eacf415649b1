"""What `data.source` may name: a benchmark, a folder of images, a table or an .npz."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cmbrl.datasets.npz import npz_dataset
from cmbrl.datasets.table import table_dataset
from cmbrl.errors import InputError, listing, nearest_name
from cmbrl.inputs.dataset import Dataset
from cmbrl.inputs.images.folders import folder_dataset
from cmbrl.inputs.nuisance import nuisance_columns, with_nuisance_files
from cmbrl.inputs.periods import with_periods
from cmbrl.inputs.tables import files
from cmbrl.params.schema import BENCHMARKS, DataParams

TABLE_OPTIONS = ("target", "domain", "group", "drop", "categorical", "text", "keep", "image_column")


def load_dataset(params: DataParams, seed: int, by: Sequence[str] = ()) -> Dataset:
    """Load what data.source names, with the subgroups of the columns `by`.

    The seed matters only to a benchmark that draws its rows.
    """
    return with_nuisance_files(_load(params, seed, by), params)


def _load(params: DataParams, seed: int, by: Sequence[str]) -> Dataset:
    path = Path(params.source).expanduser()
    named = params.source in BENCHMARKS
    if not named and (params.folder, params.setting, params.rows) != (None, None, "auto"):
        raise InputError(
            f"data.folder, data.setting and data.rows are for a benchmark, and {params.source} "
            "is none."
        )
    if files.is_table(path):
        return table_dataset(path, params, by)
    if not named and not path.exists():
        siblings = [str(entry) for entry in path.parent.glob("*")]
        raise InputError(
            f"There is no file, folder or benchmark {params.source!r}."
            f"{nearest_name(params.source, [*BENCHMARKS, *siblings])}"
        )
    if path.is_file() and path.suffix.lower() != ".npz":
        raise InputError(
            f"Cannot read {path}. Save it as one of {listing([*files.SUFFIXES, '.npz'])}."
        )
    for option in TABLE_OPTIONS:
        if getattr(params, option):
            raise InputError(f"data.{option} names a column, and {params.source} is not a table.")
    if not named and path.is_file():
        return npz_dataset(path, params, by)
    if params.weight is not None:
        raise InputError(f"data.weight names a column, and {params.source} is not a table.")
    if params.source != "celeba":
        nuisance_columns(params.nuisance, [])
    if named:
        if params.folder is None and params.source in ("pacs", "vlcs", "celeba") and path.is_dir():
            params = replace(params, folder=params.source)  # The user's copy, under that name.
        from cmbrl.datasets.named import load_benchmark

        return load_benchmark(params, seed)
    return with_periods(folder_dataset(path), params)
