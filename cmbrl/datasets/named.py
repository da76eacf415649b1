"""A benchmark from its name and `data.folder`, `data.setting` and `data.rows`."""

from pathlib import Path

from cmbrl.datasets import celeba, cmnist, photographs, scm
from cmbrl.errors import InputError, unknown_name
from cmbrl.inputs.dataset import Dataset
from cmbrl.params.schema import DataParams

ROWS = {"cmnist": 50_000, "scm": 50_000, "celeba": 5_000}
SETTINGS = {"cmnist": ("packaged", "full", "three-class"), "scm": scm.VARIANTS}


def load_benchmark(params: DataParams, seed: int) -> Dataset:
    name, setting = params.source, params.setting
    folder = None if params.folder is None else Path(params.folder).expanduser()
    if folder is not None and not folder.is_dir():
        raise InputError(f"There is no folder {folder}, which data.folder names.")
    if name not in ROWS:
        if setting is not None or params.rows != "auto":
            raise InputError(f"{name} is used whole, so it takes no data.setting or data.rows.")
        return photographs.pacs(folder) if name == "pacs" else photographs.vlcs(folder)
    rows = ROWS[name] if params.rows == "auto" else params.rows
    if name == "celeba":
        return celeba.celeba(folder, setting or celeba.CONTROL, rows, seed, params.nuisance)
    if setting not in (None, *SETTINGS[name]):
        raise unknown_name(f"setting of {name}", str(setting), SETTINGS[name])
    if name == "scm":
        return scm.structural_model(rows, seed, setting or "strong")
    if setting == "three-class":
        return cmnist.colored_mnist(rows, seed, 3, cmnist.THREE_CLASS_NOISE)
    if setting == "full" or (setting is None and folder):
        return cmnist.full_colored_mnist(folder, rows, seed)
    return cmnist.colored_mnist(rows, seed)
