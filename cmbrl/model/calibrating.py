"""Set a model's threshold and its intervals or sets, in training or for a new domain."""

from dataclasses import replace

import numpy as np

from cmbrl.adaptation.step import PredictedRows
from cmbrl.adaptation.threshold import Goal, choose_threshold, yields
from cmbrl.inputs.dataset import Array
from cmbrl.learners.base import domain_by_domain
from cmbrl.model.conformal import Conformal
from cmbrl.model.trained import Model
from cmbrl.utils.design import Design
from cmbrl.utils.origins import positions
from cmbrl.utils.outputs import as_array, expected
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU

YIELDS = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "positive predictive value",
    "npv": "negative predictive value",
}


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


def with_new_threshold(
    model: Model, goal: Goal, rows: PredictedRows, held_out: Array
) -> tuple[Model, str, dict[str, float | None]]:
    """Set the threshold on a new domain's rows. Also returns a description, and what it yields."""
    p, labelled = expected(rows.output)[:, 1], expected(held_out)[:, 1]
    threshold, basis = choose_threshold(goal, p, labelled, rows.y, rows.design)
    design = rows.labelled.design
    if min(design[rows.y == label].people for label in (0, 1)) >= MIN_PEOPLE:
        source = f"On the {len(rows.y):,} labels"
        found = yields(threshold, labelled, rows.y, design.weight)
    else:
        source = "By the model's own probabilities"
        found = yields(threshold, p, p, rows.design.weight)
    figures = (f"{YIELDS[name]} {value:.0%}" for name, value in found.items() if value is not None)
    positive = str(model.preprocessing.target.label_array()[1])
    flagged = np.average(p >= threshold, weights=rows.design.weight)
    description = (
        f"The positive class is {positive!r}, and the threshold is {threshold:.3g}, {basis}. It "
        f"flags {flagged:.0%} of these rows. {source} it yields: {', '.join(figures)}."
    )
    return model.with_threshold(threshold, goal), description, found
