"""Learn without labels how the shortcuts follow the label in a new domain.

If their features s and the stable prediction p are independent given y, then

    P(s | rest) = sum over y of p(y) P(s | y),

so p serves as a noisy label (Eastwood et al., 2023). This maximises that likelihood, with
P(s | y) = q(y | s) P(s) / q(y), a logistic model q, and the rows' own distribution as P(s).
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from scipy import special

from cmbrl.adaptation.shortcut import ShortcutModel
from cmbrl.adaptation.step import MIN_ROWS, SIGNIFICANCE, PredictedRows, Proposal, too_few_rows
from cmbrl.audit.faults import CorrelationChange
from cmbrl.inputs.dataset import Array

FEATURE_SD, VALUE_SD = 1.0, 0.2
"""The prior standard deviations of the weights of the features, and of the shortcuts' values."""
MAY_BE_A_CAUSE = (
    "Training kept it, so it may be a cause, which relearning would distort. Labels would decide."
)


@dataclass(frozen=True)
class LikelihoodRatio:
    """A linear model of log P(s | y) - log P(s), for each level of y."""

    weights: Array
    """(features, levels)"""
    bias: Array
    gain: float
    """What it adds to the penalised log-likelihood of the rows that it was fitted on."""

    def __call__(self, features: Array) -> Array:
        """Compute it for each level, up to a constant in each row."""
        return features @ self.weights + self.bias


def fit_likelihood_ratio(
    features: Array, p: Array, codes: Array, prior_sd: Array, counts: Array
) -> LikelihoodRatio:
    """Maximise the likelihood above, given the probabilities `p` of the levels.

    `prior_sd` has an entry for each feature. `counts` says how many independent rows each row
    counts as.
    """
    from scipy import optimize

    size, levels = counts.sum(), p.shape[1]
    share = counts / size
    centre = share @ features
    scale = np.sqrt(share @ np.square(features - centre)).clip(min=1e-6)
    x = ((features - centre) / scale).T.copy()  # With a column for each row, sums are faster.
    p = p.T.copy()
    precision = np.repeat((prior_sd * scale) ** -2.0, len(codes))

    def logistic(theta: Array) -> Array:
        weights = theta[levels:].reshape(len(x), -1) @ codes
        return special.softmax(weights.T @ x + theta[:levels, None], axis=0)

    def loss_and_gradient(theta: Array) -> tuple[float, Array]:
        q, slopes = logistic(theta), theta[levels:]
        marginal = q @ share[:, None] + 1e-12
        joint = p * q / marginal
        likelihood = joint.sum(0) + 1e-300
        loss = precision @ slopes**2 / 2 - counts @ np.log(likelihood)
        posterior = joint / likelihood
        ratio = posterior @ share[:, None] / marginal
        by_logit = counts * (q * (1 + ratio - ratio.T @ q) - posterior)
        by_slope = (x @ by_logit.T @ codes.T).ravel() + precision * slopes
        return loss / size, np.append(by_logit.sum(1), by_slope) / size

    start = np.append(np.log(p @ share + 1e-6), np.zeros(len(precision)))
    options = {"maxiter": 100, "ftol": 1e-7}
    fit = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    weights = fit.x[levels:].reshape(len(x), -1) @ codes / scale[:, None]
    bias = fit.x[:levels] - np.log(logistic(fit.x) @ share + 1e-12) - centre @ weights
    return LikelihoodRatio(weights, bias, -fit.fun * size)


@dataclass(frozen=True)
class Relearning:
    """The step that puts the shortcuts back to use, with their meaning in the new domain."""

    name: ClassVar[str] = "shortcut"
    effect: ClassVar[str] = "The model uses it by what these rows show it to mean here."
    shortcut: ShortcutModel
    ratio: LikelihoodRatio | None = None
    kept: bool = False
    """Whether training kept one of the suspects. Only a reversal then shows it to be no cause."""

    def fit(self, rows: PredictedRows) -> Proposal | str:
        if reason := too_few_rows(rows):
            return reason
        # A few labels only judge the result. More are learnt from too, and cross-validated.
        labelled = np.arange(len(rows.y) if rows.labelled_people > MIN_ROWS else 0)
        step = self._fitted(rows, labelled)
        if step.ratio is None:
            return "These rows show no link between it and the label."
        held_out = self._cross_validated(rows) if len(labelled) else None
        here = self.shortcut.measured_in([rows])
        size = rows.design.counts(self.shortcut.values(rows.z), rows.output).sum()
        all_reversed = all(
            CorrelationChange(before.correlations, now.correlations[0], size).is_reversed
            for before, now in zip(self.shortcut.suspects, here.suspects, strict=True)
        )
        doubt = MAY_BE_A_CAUSE if self.kept and not all_reversed else ""
        return Proposal(replace(step, shortcut=here), doubt, held_out=held_out)

    def __call__(self, rows: PredictedRows) -> PredictedRows:
        assert self.ratio is not None
        shortcut = self.shortcut
        values = shortcut.values(rows.z)
        features = shortcut.features(values)
        evidence = self.ratio(np.hstack([features, values]))
        output = shortcut.levels.updated(shortcut.stable(rows.output, features), evidence)
        return replace(rows, inputs=np.hstack([rows.inputs, values]), output=output)

    def _fitted(self, rows: PredictedRows, labelled: Array) -> Self:
        """Fit the ratio, with the labels of those rows. It stays None unless significant."""
        shortcut, levels = self.shortcut, self.shortcut.levels
        values = shortcut.values(rows.z)
        features = shortcut.features(values)
        p = levels.probabilities(shortcut.stable(rows.output, features))
        if len(labelled):
            p[labelled] = levels.of_labels(rows.y[labelled])
        counts = rows.design.counts(features, rows.output)
        return replace(self, ratio=_significant_ratio(features, values, p, levels.codes, counts))

    def _cross_validated(self, rows: PredictedRows) -> Array:
        """Give each half of the labelled people its outputs from a fit without its labels."""
        output = rows.labelled.output.copy()
        odd = pd.factorize(rows.labelled.design.person)[0] % 2 == 1
        for half in (odd, ~odd):
            step = self._fitted(rows, np.flatnonzero(~half))
            if step.ratio is not None:
                output[half] = step(rows.labelled).output[half]
        return output


def _significant_ratio(
    features: Array, values: Array, p: Array, codes: Array, counts: Array
) -> LikelihoodRatio | None:
    """Fit the ratio, and shrink it by what chance would gain. None unless it is significant.

    If several shortcuts have changed in different ways, the features do not suffice. Their values
    then get weights of their own, if those gain clearly more than chance would.
    """
    outcomes, count = max(len(codes) - 1, 1), values.shape[1]
    prior_sd = np.full(features.shape[1], FEATURE_SD)
    fit = fit_likelihood_ratio(features, p, codes, prior_sd, counts)
    fit = replace(fit, weights=np.pad(fit.weights, ((0, count), (0, 0))))
    degrees = 2 * outcomes**2
    if count > 1:
        prior_sd = np.append(prior_sd, np.full(count, VALUE_SD))
        wider = fit_likelihood_ratio(np.hstack([features, values]), p, codes, prior_sd, counts)
        if wider.gain - fit.gain > 2 * count * outcomes:
            fit = wider
            degrees += count * outcomes
    if special.chdtrc(degrees, max(2 * fit.gain, 0)) > SIGNIFICANCE:
        return None
    shrinkage = 1 - degrees / (2 * fit.gain)
    return LikelihoodRatio(shrinkage * fit.weights, shrinkage * fit.bias, fit.gain)
