"""Predictions for raw inputs, as the table that `cmbrl predict` and a served model return."""

from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from cmbrl.coding.images import ImageReader
from cmbrl.coding.reader import Reader
from cmbrl.coding.tables import TableReader
from cmbrl.data.dataset import Array, ImageFiles, Inputs
from cmbrl.data.npz import read_arrays
from cmbrl.errors import InputError
from cmbrl.images.folders import find_images
from cmbrl.model import Model
from cmbrl.tables import files
from cmbrl.tables.cells import Names
from cmbrl.tables.dataset import image_column

PATH_COLUMN = "path"


def probabilities(logits: Tensor) -> Array:
    return logits.double().softmax(1).numpy()


def model_inputs(reader: Reader, x: Inputs, folder: Path = Path()) -> Inputs:
    """For a model of images, a table stands for its column of paths, which start at `folder`."""
    if not (isinstance(reader, ImageReader) and isinstance(x, pd.DataFrame)):
        return x
    table = x.rename(columns=str)
    wanted = table.columns[0] if table.shape[1] == 1 else reader.column or PATH_COLUMN
    return image_column(table[Names("column", table.columns).find(wanted)], folder)


def read_inputs(reader: Reader, path: Path) -> Inputs:
    """A table, an .npz, an image, or a folder of images."""
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix == ".npz":
        return read_arrays(path, ["x"], [])["x"]
    if suffix not in files.SUFFIXES:
        return find_images(path)
    if isinstance(reader, ImageReader):
        table = files.read_table(path, [reader.column or PATH_COLUMN], numeric=[])
        return model_inputs(reader, table, path.parent)
    if isinstance(reader, TableReader):
        used = [column.name for column in reader.columns]
        return files.read_table(path, used, numeric=used)
    raise InputError("This model was trained on an array without names. Give it an .npz with x.")


def prediction_table(model: Model, x: Inputs, device: str) -> pd.DataFrame:
    """A row per input, in order. An unreadable image has no prediction, and an `error`."""
    scaled, problems = model.coding.inputs(x, device)
    output, target = model.outputs(scaled, device), model.coding.target
    table = pd.DataFrame({"prediction": target.decode(output)})
    if target.labels is not None:
        names = [f"probability_{label}" for label in target.labels]
        table = table.join(pd.DataFrame(probabilities(output), columns=names))
    if isinstance(x, ImageFiles):
        table = table.astype({"prediction": object})
        table.loc[list(problems)] = np.nan
        table.insert(0, PATH_COLUMN, x.paths)
        table["error"] = [problems.get(row, "") for row in range(len(table))]
    return table
