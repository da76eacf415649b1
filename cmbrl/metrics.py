"""Scores on held-out rows, and the layout of metrics.json."""

import torch
from torch import Tensor

from cmbrl.coding.target import Target
from cmbrl.data.rows import Rows
from cmbrl.model import Model
from cmbrl.storage import Json


def scores(output: Tensor, rows: Rows, target: Target) -> Json | None:
    """Over all the rows and in each domain. None if there are no rows."""
    if not len(rows):
        return None
    per_domain = {
        name: _scores(output[here], rows.y[here], target)
        for number, name in enumerate(rows.domains)
        if (here := rows.u == number).any()
    }
    return {**_scores(output, rows.y, target), "per_domain": per_domain}


def _scores(output: Tensor, y: Tensor, target: Target) -> Json:
    if target.classes is None:
        error = (output[:, 0].double() - y).square().mean().item()
        variance = y.double().var(correction=0).item()
        r2 = 1 - error / variance if variance > 0 else None
        return {"rmse": error**0.5 * target.std, "r2": r2, "rows": len(y)}
    right = (output.argmax(1) == y).double()
    recalls = torch.bincount(y, right) / torch.bincount(y)
    balanced = recalls.nanmean().item()
    return {"accuracy": right.mean().item(), "balanced_accuracy": balanced, "rows": len(y)}


def headline_metric(task: str) -> str:
    return "r2" if task == "regression" else "accuracy"


def blanket_summary(model: Model) -> Json:
    blanket, names = model.blanket, model.latent_names()
    tested = blanket.level is not None
    return {
        "size": len(blanket.members),
        "latents": blanket.members,
        "names": [names[i] for i in blanket.members] if tested else [],
        "candidates": blanket.latents,
        "tests": len({(test.latent, tuple(test.given)) for test in blanket.decisions}),
        "encoder": model.representation.encoder,
    }


def invariance_summary(model: Model) -> Json:
    """`p_value` is that of the first check, and `p_value_after` that of the correction's."""
    predictor, names = model.predictor, model.latent_names()
    return {
        "status": predictor.status,
        "p_value": predictor.p_value,
        "p_value_after": predictor.after and predictor.after.p_value,
        "shift_axes": predictor.axes.shape[1],
        "left_out": [names[model.blanket.members[i]] for i in predictor.left_out],
    }
