"""The equation of a linear model, in the units of the user's columns and label."""

import numpy as np
import pandas as pd
import torch

from cmbrl.adaptation.calibration import Recalibration
from cmbrl.adaptation.rates import ClassRate
from cmbrl.learners.network import Networks
from cmbrl.model.trained import Model
from cmbrl.utils.outputs import as_array

INTERCEPT = "(intercept)"


def coefficients(model: Model) -> pd.DataFrame | None:
    """Give a row for the intercept and each column that is used. None unless the model is linear.

    Numbers have a `coefficient`. Two classes have one in log-odds of the positive, and its
    `odds_ratio`. More have one for each class, in its logit.
    """
    if not _is_linear(model):
        return None
    used, scaler, target = model.used, model.preprocessing.scaler, model.preprocessing.target
    probes = torch.zeros(len(used) + 1, model.blanket.latents)
    probes[range(1, len(probes)), used] = 1
    output = as_array(model.outputs(probes, "cpu")) * target.std + target.mean
    slopes = (output[1:] - output[0]) * as_array(scaler.factor)[used, None]
    values = np.vstack([output[0] - as_array(scaler.centre)[used] @ slopes, slopes])
    names = model.latent_names()
    terms = pd.Index([INTERCEPT, *(names[i] for i in used)], name="term")
    if target.labels is None:
        return pd.DataFrame({"coefficient": values[:, 0]}, terms)
    if len(target.labels) > 2:
        columns = [f"coefficient_{label}" for label in target.labels]
        return pd.DataFrame(values - values.mean(1, keepdims=True), terms, columns)
    odds = values[:, 1] - values[:, 0]
    return pd.DataFrame({"coefficient": odds, "odds_ratio": np.exp(odds.clip(max=700))}, terms)


def _is_linear(model: Model) -> bool:
    ensemble, steps = model.predictor.ensemble, model.adaptation.steps if model.adaptation else []
    return (
        model.representation.vae is None
        and bool(model.preprocessing.reader.fields)
        and isinstance(ensemble, Networks)
        and len(ensemble.network.weights) == 1
        and all(isinstance(step, Recalibration | ClassRate) for step in steps)
    )
