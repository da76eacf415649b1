"""Imported by the served_model.py that release 0.1.0 stored with each MLflow model."""

from typing import Any


def as_inputs(x: Any) -> Any:
    """Pass the input on. The model's reader checks it, in `cmbrl.prediction.model_inputs`."""
    return x
