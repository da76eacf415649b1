"""What a model that was logged to MLflow calls. Stored models rely on this name and signature."""

import logging
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import DATA_URL, ImageFiles
from cmbrl.model.prediction import prediction_table
from cmbrl.model.trained import Model

IMAGE_FOLDER = "CMBRL_IMAGE_FOLDER"
REFUSED = f"it is neither a data URL nor a file in the folder that {IMAGE_FOLDER} names"


def predictor_of(folder: str, trust: Collection[str]) -> Callable[..., pd.DataFrame]:
    """Load a model, and return a function from a request's data to a table of predictions.

    Its second argument is the level of the intervals or sets to add, or 0 for none. A request can
    name image files only in the folder that the variable CMBRL_IMAGE_FOLDER names.
    """
    model, image_folder = Model.load(Path(folder), trust), _image_folder()

    def predict(inputs: Any, level: float) -> pd.DataFrame:
        warn = logging.getLogger("cmbrl").warning
        return prediction_table(model, inputs, "auto", warn, level=level or None)

    def answer(data: Any, level: float = 0) -> pd.DataFrame:
        inputs = model.preprocessing.reader.accept(_rows_of(data))
        if not isinstance(inputs, ImageFiles):
            return predict(inputs, level)
        allowed = np.array([_allowed_image(path, image_folder) for path in inputs.paths], object)
        table = predict(replace(inputs, paths=allowed), level).assign(path=inputs.paths)
        table.loc[allowed == "", "error"] = REFUSED
        return table.astype(object).where(table.notna(), None)

    return answer


def _rows_of(data: Any) -> Any:
    """Bring each form in which MLflow passes a request on to one that a reader takes."""
    if isinstance(data, str | os.PathLike):  # A reader would list the folder of that name.
        return [data]
    is_records = isinstance(data, list) and all(isinstance(row, dict) for row in data)
    if is_records or isinstance(data, dict):
        return pd.DataFrame(data)
    is_one_row = isinstance(data, pd.DataFrame) and len(data) == 1
    if is_one_row and all(isinstance(value, list) for value in data.iloc[0]):
        return pd.DataFrame(data.iloc[0].to_dict())  # It makes one row of {"column": ["a", "b"]}.
    return data


def _image_folder() -> Path | None:
    if not (name := os.environ.get(IMAGE_FOLDER)):
        return None
    if not (folder := Path(os.path.abspath(Path(name).expanduser()))).is_dir():
        raise InputError(f"There is no folder {name}, which {IMAGE_FOLDER} names.")
    return folder


def _allowed_image(path: str, folder: Path | None) -> str:
    """Return a data URL as it is, the real path of a file in the folder, and otherwise "".

    A path must lie in the folder both as it is written and once its links are followed. The first
    check comes before the disk is read, so that no answer depends on what is outside the folder.
    """
    if path.startswith(DATA_URL):
        return path
    if folder is None or not (written := folder / path).is_relative_to(folder):
        return ""
    if ".." in written.parts:
        return ""
    try:
        real = written.resolve(strict=True)
    except (OSError, RuntimeError, ValueError):  # No such file, a loop of links, or a null byte.
        return ""
    return str(real) if real.is_relative_to(folder.resolve()) and real.is_file() else ""
