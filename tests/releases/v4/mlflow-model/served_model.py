"""A cmbrl model as MLflow serves it. MLflow stores this file with it, and pickles nothing.

A stored copy may run under a later cmbrl, so it calls one function, which must stay.
"""

from typing import Any

import mlflow

from cmbrl.serving import predictor_of


class ServedModel(mlflow.pyfunc.PythonModel):  # type: ignore[name-defined]
    def load_context(self, context: Any) -> None:
        self.answer = predictor_of(context.artifacts["model"], context.model_config["trust"])

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        # MLflow would read annotations here as a schema, and convert the input to fit it.
        return self.answer(model_input, (params or {}).get("level", 0))


mlflow.models.set_model(ServedModel())
