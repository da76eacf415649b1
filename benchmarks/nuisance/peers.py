"""Linear peers on the same features. Each takes x, y, the attribute or NaN, and a seed."""

from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.utils.class_weight import compute_sample_weight
from torch.nn.functional import cross_entropy

from cmbrl.inputs.dataset import Array
from cmbrl.utils.runtime import numpy_generator, torch_generator

PENALTIES, FOLDS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0), 3
"""As scikit-learn's C."""
RATES, STEPS = (0.003, 0.01, 0.03, 0.1), 200


def _balanced(x: Array, y: Array, group: Array, seed: int) -> Any:
    """Give each group the same weight, and choose the penalty by the loss under those weights."""
    weight = compute_sample_weight("balanced", group)
    weight *= len(y) / 2 / np.bincount(y, weight)[y]  # A class may lack one of its groups.
    fold = np.empty(len(y), dtype=int)
    fold[np.lexsort((numpy_generator(seed, "peer").random(len(y)), y))] = np.arange(len(y)) % FOLDS

    def fitted(c: float, rows: Array | slice) -> Any:
        return LogisticRegression(C=c, max_iter=300).fit(x[rows], y[rows], weight[rows])

    def loss(c: float) -> float:
        p = np.empty(len(y))
        for k in range(FOLDS):
            p[fold == k] = fitted(c, fold != k).predict_proba(x[fold == k])[:, 1]
        return float(weight @ (p - y) ** 2)

    return fitted(min(PENALTIES, key=loss), slice(None))


def logistic(x: Array, y: Array, attribute: Array, seed: int) -> Any:
    return _balanced(x, y, y, seed)


def dfr(x: Array, y: Array, attribute: Array, seed: int) -> Any:
    """Last-layer retraining on the rows with an attribute (Kirichenko et al., 2023).

    Weights balance the groups, since drawing equal groups from 50 rows would leave almost none.
    """
    known = ~np.isnan(attribute)
    return _balanced(x[known], y[known], (2 * y + attribute)[known], seed)


def xrm(x: Array, y: Array, attribute: Array, seed: int) -> Any:
    """Balance the groups of label and cross-mistake (Pezeshki et al., 2024).

    As there, the rate that leaves most labels flipped is chosen.
    """
    _, mistakes = max((_twins(x, y, rate, seed) for rate in RATES), key=lambda found: found[0])
    return _balanced(x, y, 2 * y + mistakes, seed)


def _twins(features: Array, labels: Array, rate: float, seed: int) -> tuple[float, Array]:
    """Train on a half each, and flip labels towards the confident predictions of the other twin."""
    generator, x, y = (
        torch_generator(seed, "xrm"),
        torch.tensor(features).float(),
        torch.tensor(labels),
    )
    weights, biases = (torch.zeros(2, size, 2, requires_grad=True) for size in (x.shape[1], 1))
    optimiser = torch.optim.SGD([weights, biases], rate, momentum=0.9)
    half, rows, target = torch.randint(2, y.shape, generator=generator), torch.arange(len(y)), y
    for _ in range(STEPS):
        logits = x @ weights + biases
        optimiser.zero_grad()
        balance = 1 / target.bincount(minlength=2).clamp(min=1)
        cross_entropy(logits[half, rows], target, balance).backward()
        optimiser.step()
        confidence, guess = logits.detach()[1 - half, rows].softmax(1).max(1)
        flips = torch.rand(len(y), generator=generator) < 2 * confidence - 1
        target = torch.where(flips, guess, target)
    mistakes = (logits.argmax(2) != y).any(0).numpy()
    collapsed = len(target.unique()) < 2
    return 0.0 if collapsed else float((target != y).float().mean()), mistakes


PEERS = {"logistic": logistic, "dfr": dfr, "xrm": xrm}
