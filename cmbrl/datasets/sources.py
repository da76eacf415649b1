"""Load what `data.source` names: a benchmark, a folder of images, a table or an .npz."""

from collections.abc import Sequence
from pathlib import Path

from cmbrl.datasets import celeba, mnist, photographs, synthetic
from cmbrl.datasets.files import npz_dataset, table_dataset
from cmbrl.errors import InputError, listing, nearest_name, unknown_name
from cmbrl.inputs.dataset import Dataset
from cmbrl.inputs.images.folders import folder_dataset
from cmbrl.inputs.nuisance import nuisance_columns, with_nuisance_files
from cmbrl.inputs.periods import with_periods
from cmbrl.io import files
from cmbrl.params.schema import BENCHMARKS, DataParams

TABLE_OPTIONS = ("target", "domain", "group", "drop", "categorical", "text", "keep", "image_column")
DEFAULT_ROWS = {"cmnist": 50_000, "scm": 50_000, "celeba": 5_000}
SETTINGS = {"cmnist": ("packaged", "full", "three-class"), "scm": synthetic.VARIANTS}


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
            "is not one."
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
        return _benchmark(params, seed)
    return with_periods(folder_dataset(path), params)


def _benchmark(params: DataParams, seed: int) -> Dataset:
    """Load a benchmark by its name, with data.folder, data.setting and data.rows."""
    name = params.source
    setting = params.setting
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
