"""Learn without labels how the shortcuts follow the label in a new domain.

If their features s and the stable prediction p are independent given y, then

    P(s | rest) = sum over y of p(y) P(s | y),

so p serves as a noisy label (Eastwood et al., 2023). This maximises that likelihood, with
P(s | y) = q(y | s) P(s) / q(y), a logistic model q, and the rows' own distribution as P(s).
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from scipy import special

from cmbrl.adaptation.shortcut import ShortcutModel
from cmbrl.adaptation.step import MIN_ROWS, Batch, Proposal, too_few
from cmbrl.audit.relations import Relation
from cmbrl.inputs.dataset import Array

FEATURE_SPREAD, VALUE_SPREAD = 1.0, 0.2
"""The prior deviations of the weights of the features, and of the shortcuts' own values."""
MAX_VALUES = 40
MAY_BE_A_CAUSE = (
    "Training kept it, so it may be a cause, which relearning would distort. Labels would decide."
)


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


def fit_tilt(features: Array, p: Array, codes: Array, spreads: Array, counts: Array) -> Tilt:
    """Fit on the probabilities of the levels. `spreads` are each feature's prior deviation.

    `counts` says how many independent rows each counts as.
    """
    from scipy import optimize

    rows, levels = counts.sum(), p.shape[1]
    share = counts / rows
    centre = share @ features
    scale = np.sqrt(share @ np.square(features - centre)).clip(min=1e-6)
    x, by_level = ((features - centre) / scale).T.copy(), p.T.copy()
    penalty = np.repeat((spreads * scale) ** -2.0, len(codes))

    def shares(theta: Array) -> Array:
        weights = theta[levels:].reshape(len(x), -1) @ codes
        return special.softmax(weights.T @ x + theta[:levels, None], axis=0)

    def loss_and_gradient(theta: Array) -> tuple[float, Array]:
        q = shares(theta)
        mean = q @ share[:, None] + 1e-12
        joint = by_level * q / mean
        total = joint.sum(0) + 1e-300
        posterior = joint / total
        ratio = posterior @ share[:, None] / mean
        gradient = counts * (q * (1 + ratio - ratio.T @ q) - posterior)
        own = theta[levels:]
        by_weight = (x @ gradient.T @ codes.T).ravel() + penalty * own
        loss = penalty @ own**2 / 2 - counts @ np.log(total)
        return loss / rows, np.append(gradient.sum(1), by_weight) / rows

    start = np.append(np.log(share @ p + 1e-6), np.zeros(len(penalty)))
    options = {"maxiter": 100, "ftol": 1e-7, "gtol": 1e-5}
    fit = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    weights = fit.x[levels:].reshape(len(x), -1) @ codes / scale[:, None]
    bias = fit.x[:levels] - np.log(shares(fit.x) @ share + 1e-12) - centre @ weights
    return Tilt(weights, bias, -fit.fun * rows)


@dataclass(frozen=True)
class Relearning:
    name: ClassVar[str] = "shortcut"
    effect: ClassVar[str] = "The model uses it by what these rows show it to mean here."
    shortcut: ShortcutModel
    tilt: Tilt | None = None
    kept: bool = False
    """Whether training kept one of the suspects. Only a reversal then shows it to be no cause."""

    def fit(self, batch: Batch) -> Proposal | str:
        if reason := too_few(batch, needs_labels=False):
            return reason
        shortcut = self.shortcut
        features = shortcut.features(values := shortcut.values(batch.z))
        p = shortcut.levels.probabilities(shortcut.stable(batch.output, features))
        # A few labels only judge the result. More are learnt from too, and judge it by halves.
        labelled = np.arange(len(batch.y) * (batch.labelled_people > MIN_ROWS))
        counts = batch.design.counts(features, batch.output)

        def fitted(rows: Array) -> Relearning:
            known = p.copy()
            if len(rows):
                known[rows] = shortcut.levels.known(batch.y[rows])
            tilt = _significant_tilt(values, features, known, shortcut.levels.codes, counts)
            return replace(self, tilt=tilt)

        if (step := fitted(labelled)).tilt is None:
            return "These rows show no link between it and the label."
        held_out = None
        if len(labelled):
            held_out = batch.labelled.output.copy()
            odd = np.append(0, np.diff(batch.labelled.design.person) != 0).cumsum() % 2 == 1
            for half in (~odd, odd):
                if (other := fitted(labelled[~half])).tilt:
                    held_out[half] = other(batch.labelled).output[half]
        here = shortcut.expecting([batch])
        doubt = self.kept and not all(
            Relation(before.relations, now.relations[0], counts.sum()).reversed
            for before, now in zip(shortcut.suspects, here.suspects, strict=True)
        )
        return Proposal(replace(step, shortcut=here), MAY_BE_A_CAUSE * doubt, held_out=held_out)

    def __call__(self, batch: Batch) -> Batch:
        assert self.tilt is not None
        shortcut = self.shortcut
        features = shortcut.features(values := shortcut.values(batch.z))
        evidence = self.tilt(np.hstack([features, values]))
        output = shortcut.levels.updated(shortcut.stable(batch.output, features), evidence)
        return replace(batch, inputs=np.hstack([batch.inputs, values]), output=output)


def _significant_tilt(
    values: Array, features: Array, p: Array, codes: Array, counts: Array
) -> Tilt | None:
    """Fit a tilt of the features and then the values, and shrink it by what chance would gain.

    The values get a weight only if the features do not suffice. None if it fails a test at 1%.
    """
    outcomes = max(len(codes) - 1, 1)
    spreads = np.full(features.shape[1], FEATURE_SPREAD)
    tilt, degrees = fit_tilt(features, p, codes, spreads, counts), 2 * outcomes**2
    tilt = replace(tilt, weights=np.pad(tilt.weights, ((0, values.shape[1]), (0, 0))))
    if 1 < values.shape[1] <= MAX_VALUES:
        spreads = np.append(spreads, np.full(values.shape[1], VALUE_SPREAD))
        wider = fit_tilt(np.hstack([features, values]), p, codes, spreads, counts)
        if wider.gain - tilt.gain > 2 * (more := values.shape[1] * outcomes):
            tilt, degrees = wider, degrees + more
    if special.chdtrc(degrees, max(2 * tilt.gain, 0)) > 0.01:
        return None
    shrink = 1 - degrees / (2 * tilt.gain)
    return Tilt(shrink * tilt.weights, shrink * tilt.bias, tilt.gain)
