"""Set a model's threshold and its intervals or sets in training."""

from dataclasses import replace

from cmbrl.adaptation.threshold import Goal, choose_threshold
from cmbrl.learners.base import domain_by_domain
from cmbrl.model.conformal import Conformal
from cmbrl.model.trained import Model
from cmbrl.utils.design import Design
from cmbrl.utils.origins import positions
from cmbrl.utils.outputs import as_array, expected
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU


def calibrated(model: Model, held_out: Rows, by_domain: bool, latents: Rows) -> Model:
    """Calibrate on training rows. The x of `held_out` holds their held-out outputs."""
    held_out = held_out.to(CPU)
    z = latents.x[positions(latents.origin, held_out.origin)]
    final = as_array(domain_by_domain(model.outputs_of_latents, z, held_out.u))
    if goal := Goal.in_params(model.params.evaluation, model.preprocessing.target):
        p, unseen = (expected(output)[:, 1] for output in (final, as_array(held_out.x)))
        y, design = as_array(held_out.y), Design.of_rows(held_out)
        model = replace(model, threshold=choose_threshold(goal, p, unseen, y, design)[0])
    inputs = as_array(model.predictor.inputs(z[:, model.selected]))
    return replace(model, conformal=Conformal.fit(inputs, held_out, by_domain, final))
