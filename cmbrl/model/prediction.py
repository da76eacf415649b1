"""Predictions for raw inputs, as the table that `cmbrl predict` and a served model return."""

import warnings
from collections.abc import Callable

import pandas as pd
from torch import Tensor

from cmbrl.adaptation.threshold import check_share
from cmbrl.audit.faults import UNKNOWN
from cmbrl.audit.findings import audit, empty_rows
from cmbrl.audit.new_rows import NewRows
from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Inputs
from cmbrl.inputs.reader import Reading
from cmbrl.model.conformal import MIN_CALIBRATION_PEOPLE
from cmbrl.model.explanation import contributions
from cmbrl.model.trained import Model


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
        table = table.join(contributions(model, scaled, device).add_prefix("contribution_"))
    return model.preprocessing.reader.annotate(table, x, reading)
