"""What a model that was logged to MLflow calls. Stored models rely on this name and signature."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pandas as pd

from cmbrl.model.prediction import prediction_table
from cmbrl.model.trained import Model


def predictor_of(folder: str, trust: Collection[str]) -> Callable[..., pd.DataFrame]:
    """Load a model, and return a function from a request's data to a table of predictions.

    Its second argument is the level of the intervals or sets to add, or 0 for none.
    """
    model = Model.load(Path(folder), trust)

    def answer(data: Any, level: float = 0) -> pd.DataFrame:
        records = isinstance(data, list) and all(isinstance(row, dict) for row in data)
        x = pd.DataFrame(data) if records or isinstance(data, dict) else data
        inputs = model.preprocessing.reader.accept(x)
        warn = logging.getLogger("cmbrl").warning
        table = prediction_table(model, inputs, "auto", warn, level=level or None)
        return table.astype(object).where(table.notna(), None) if "error" in table else table

    return answer
