"""The metrics of a model's outputs. A metric that is undefined for the rows is None."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cmbrl.inputs.target import Target
from cmbrl.nn.likelihoods import prediction_loss
from cmbrl.rows import Rows
from cmbrl.storage import Json


def scores(output: Tensor, rows: Rows, target: Target) -> Json | None:
    """Score all the rows, and those of each domain. None if there are no rows."""
    if not len(rows):
        return None
    score: Callable[[Tensor, Tensor], Json]
    score = _class_scores if target.classes else partial(_number_scores, unit=target.std)
    per_domain = {
        name: score(output[here].double(), rows.y[here])
        for number, name in enumerate(rows.domains)
        if (here := rows.u == number).any()
    }
    return {**score(output.double(), rows.y), "per_domain": per_domain}


def _number_scores(output: Tensor, y: Tensor, unit: float) -> Json:
    errors, variance = output[:, 0] - y, y.double().var(correction=0).item()
    squared = errors.square().mean().item()
    r2 = 1 - squared / variance if variance > 0 else None
    mae = errors.abs().mean().item() * unit
    return {"rmse": squared**0.5 * unit, "r2": r2, "mae": mae, "rows": len(y)}


def _class_scores(logits: Tensor, y: Tensor) -> Json:
    """Score logits against class numbers.

    A class that training lacked has a number past the last logit, and the probability 0.
    """
    from sklearn.metrics import average_precision_score, roc_auc_score

    right, classes = (logits.argmax(1) == y).double(), logits.shape[1]
    recalls, known = torch.bincount(y, right) / torch.bincount(y), y < classes
    p = logits.softmax(1)
    of_truth = p.gather(1, y.clamp(max=classes - 1)[:, None])[:, 0] * known
    brier = (p.square().sum(1) - 2 * of_truth + 1).mean().item() / (2 if classes == 2 else 1)
    # Each class against the rest, averaged. Of two classes, the second is the positive one.
    present = y.unique().tolist()
    ranked = [k for k in present if (classes == 2) <= k < classes and len(present) > 1]
    pairs = [((y == k).numpy(), p[:, k].numpy()) for k in ranked]
    ranking = {"auroc": roc_auc_score, "average_precision": average_precision_score}
    return {
        "accuracy": right.mean().item(),
        "balanced_accuracy": recalls.nanmean().item(),
        **{
            name: float(np.mean([metric(*pair) for pair in pairs])) if pairs else None
            for name, metric in ranking.items()
        },
        "brier": brier,
        "log_loss": prediction_loss(logits, y).mean().item() if known.all() else None,
        "rows": len(y),
    }


def headline_metric(task: str) -> str:
    return "r2" if task == "regression" else "accuracy"
