"""Set a trained model's threshold, and its intervals or sets, from its held-out training rows."""

from dataclasses import replace

from cmbrl.adaptation.threshold import Goal, choose_threshold
from cmbrl.model.conformal import Conformal
from cmbrl.model.trained import Model
from cmbrl.utils.origins import positions
from cmbrl.utils.outputs import as_array, expected
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU


def calibrated(model: Model, held_out: Rows, by_domain: bool, latents: Rows) -> Model:
    """The x of `held_out` holds the rows' held-out outputs, and `latents` has them all."""
    held_out = held_out.to(CPU)
    if goal := Goal.in_params(model.params.evaluation, model.preprocessing.target):
        p, y = expected(as_array(held_out.x))[:, 1], as_array(held_out.y)
        weight = None if held_out.weight is None else as_array(held_out.weight)
        model = replace(model, threshold=choose_threshold(goal, p, p, y, weight)[0])
    z = latents.x[positions(latents.origin, held_out.origin)]
    inputs = as_array(model.predictor.inputs(z[:, model.blanket.selected]))
    return replace(model, conformal=Conformal.fit(inputs, held_out, by_domain))
