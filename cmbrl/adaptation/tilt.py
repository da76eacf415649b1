"""Learn without labels how some features follow the label in a new domain.

If the features s and the stable prediction p are independent given y, then

    P(s | rest) = sum over y of p(y) P(s | y),

so p serves as a noisy label (Eastwood et al., 2023). This maximises that likelihood, with
P(s | y) = q(y | s) P(s) / q(y), a logistic model q, and the rows' own distribution as P(s).
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from cmbrl.inputs.dataset import Array


@dataclass(frozen=True)
class Tilt:
    weights: Array
    """(features, levels)"""
    bias: Array
    gain: float
    """The nats that it adds to the log-likelihood of all the rows."""

    def __call__(self, features: Array) -> Array:
        """Compute log P(s | y) for each level, up to a constant in each row."""
        return features @ self.weights + self.bias


def fit_tilt(features: Array, p: Array, codes: Array, spreads: Array) -> Tilt:
    """Fit on the probabilities of the levels. `spreads` are each feature's prior deviation."""
    rows, levels = p.shape
    centre = features.mean(0)
    scale = features.std(0).clip(min=1e-6)
    x, by_level = ((features - centre) / scale).T.copy(), p.T.copy()
    penalty = np.repeat((spreads * scale) ** -2.0, len(codes))

    def shares(theta: Array) -> Array:
        weights = theta[levels:].reshape(len(x), -1) @ codes
        return special.softmax(weights.T @ x + theta[:levels, None], axis=0)

    def loss_and_gradient(theta: Array) -> tuple[float, Array]:
        q = shares(theta)
        mean = q.mean(1, keepdims=True) + 1e-12
        joint = by_level * q / mean
        total = joint.sum(0) + 1e-300
        posterior = joint / total
        ratio = posterior.mean(1, keepdims=True) / mean
        gradient = q * (1 + ratio - ratio.T @ q) - posterior
        own = theta[levels:]
        by_weight = (x @ gradient.T @ codes.T).ravel() + penalty * own
        loss = penalty @ own**2 / 2 - np.log(total).sum()
        return loss / rows, np.append(gradient.sum(1), by_weight) / rows

    start = np.append(np.log(p.mean(0) + 1e-6), np.zeros(len(penalty)))
    options = {"maxiter": 100, "ftol": 1e-7, "gtol": 1e-5}
    fit = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    weights = fit.x[levels:].reshape(len(x), -1) @ codes / scale[:, None]
    bias = fit.x[:levels] - np.log(shares(fit.x).mean(1) + 1e-12) - centre @ weights
    return Tilt(weights, bias, -fit.fun * rows)
