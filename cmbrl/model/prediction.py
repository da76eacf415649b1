"""Predictions for raw inputs, as a table, and the calibration of their intervals."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import pandas as pd
from torch import Tensor

from cmbrl.adaptation.threshold import Goal, check_share, choose_threshold
from cmbrl.audit.faults import UNKNOWN
from cmbrl.audit.findings import audit, empty_rows
from cmbrl.audit.new_rows import NewRows
from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Inputs
from cmbrl.inputs.reader import Reading
from cmbrl.learners.base import domain_by_domain
from cmbrl.model.conformal import MIN_CALIBRATION_PEOPLE, Conformal
from cmbrl.model.explanation import contributions
from cmbrl.model.trained import Model
from cmbrl.utils.groups import Design
from cmbrl.utils.outputs import as_array, expected
from cmbrl.utils.rows import Rows, positions
from cmbrl.utils.runtime import CPU


def scaled_inputs(
    model: Model, x: Inputs, device: str, warn: Callable[[str], None] = warnings.warn
) -> tuple[Tensor, Reading]:
    """Read and scale the columns that the model uses, and warn of what is wrong with them.

    The audit looks at the whole batch, but changes no prediction.
    """
    new = NewRows.of_columns(model.preprocessing, x, device, model.wanted)
    notes = new.reading.notes
    for note in new.reading.warnings:
        warn(note)
    found = audit(model, new, severe_only=True) if model.expectations else empty_rows(model, new)
    for finding in found:
        if finding.fault.problem != UNKNOWN or f"categories of {finding.column}" not in notes:
            warn(f"These rows differ from training. {finding}")
    return new.x, new.reading


def caveat(model: Model, level: float) -> str:
    """Say why intervals or sets at that level may fall short, if so. Refuse if there are none."""
    check_share("level", 0 if level is None else level)
    if model.conformal is None:
        raise InputError(
            "This model has no prediction intervals or sets, since it comes from cmbrl 0.2.0 or "
            f"earlier, or learnt from under {MIN_CALIBRATION_PEOPLE} rows or groups. "
            "Train it again to get them."
        )
    return model.conformal.caveat(level)


def prediction_table(
    model: Model,
    x: Inputs,
    device: str,
    warn: Callable[[str], None] = warnings.warn,
    explain: bool = False,
    level: float | None = None,
) -> pd.DataFrame:
    """Predict a row for each input, in order. An unreadable image gets an `error` instead."""
    if level is not None and (note := caveat(model, level)):
        warn(note)
    scaled, reading = scaled_inputs(model, x, device, warn)
    target = model.preprocessing.target
    if level is None:
        output, regions = model.outputs(scaled, device), None
    else:
        output, regions = model.outputs_and_regions(scaled, device, level)
    table = pd.DataFrame({"prediction": model.decode(output)})
    if target.labels is not None:
        names = [f"probability_{label}" for label in target.labels]
        table = table.join(pd.DataFrame(output.double().softmax(1).numpy(), columns=names))
    if regions is not None and target.labels is None:
        table[["lower", "upper"]] = regions * target.std + target.mean
    elif regions is not None:
        names = [f"in_set_{label}" for label in target.labels or []]
        table = table.join(pd.DataFrame(regions, columns=names, dtype=object))  # Some may be empty.
    if explain:
        table = table.join(contributions(model, scaled, device, x).add_prefix("contribution_"))
    return model.preprocessing.reader.annotate(table, x, reading)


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
