"""A cmbrl model as MLflow serves it. MLflow stores this file with it, and pickles nothing."""

from pathlib import Path
from typing import Any

import mlflow
import pandas as pd

from cmbrl.data.arguments import as_inputs
from cmbrl.model import Model
from cmbrl.prediction import model_inputs, prediction_table


class ServedModel(mlflow.pyfunc.PythonModel):  # type: ignore[name-defined]
    def load_context(self, context: Any) -> None:
        self.model = Model.load(Path(context.artifacts["model"]))

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        # MLflow would read annotations here as a schema, and convert the input to fit it.
        records = isinstance(model_input, list) and all(isinstance(r, dict) for r in model_input)
        if records or isinstance(model_input, dict):
            model_input = pd.DataFrame(model_input)
        x = model_inputs(self.model.coding.reader, as_inputs(model_input))
        table = prediction_table(self.model, x, "auto")
        return table.astype(object).where(table.notna(), None) if "error" in table else table


mlflow.models.set_model(ServedModel())
