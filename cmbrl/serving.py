"""What a model that was logged to MLflow calls. Stored models rely on this name and signature."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pandas as pd

from cmbrl.model.prediction import prediction_table
from cmbrl.model.trained import Model


def predictor_of(folder: str, trust: Collection[str]) -> Callable[[Any], pd.DataFrame]:
    """Load a model, and return a function from a request's data to a table of predictions."""
    model = Model.load(Path(folder), trust)

    def answer(data: Any) -> pd.DataFrame:
        records = isinstance(data, list) and all(isinstance(row, dict) for row in data)
        x = pd.DataFrame(data) if records or isinstance(data, dict) else data
        inputs = model.preprocessing.reader.accept(x)
        table = prediction_table(model, inputs, "auto", logging.getLogger("cmbrl").warning)
        return table.astype(object).where(table.notna(), None) if "error" in table else table

    return answer
