"""Recalibrate on a few labels: a new intercept and slope, shrunk toward no change.

Both changes have Gaussian priors. Their standard deviations are those of the changes that the
training domains needed when each was left out (empirical Bayes).
"""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np
from scipy import special

from cmbrl.adaptation.step import PredictedRows, Proposal, too_few_labels
from cmbrl.inputs.dataset import Array
from cmbrl.utils.calibration import Line, fit_line

PRIOR_MIXTURE = {(0.1, 0.1): 0.6, (1, 1): 0.3, (3, 1): 0.075, (10, 3): 0.02, (30, 30): 0.005}
"""Multiples of the two standard deviations, with their weights. A few domains give only a rough
estimate, so the prior has heavy tails. The first component stands for no change."""
DEFAULT_SD = np.array([0.4, 0.2])
"""Of the intercept and the slope, where there is no second domain to estimate them."""


@dataclass(frozen=True)
class Recalibration:
    """The step that gives the outputs a new intercept and slope."""

    name: ClassVar[str] = "recalibration"
    effect: ClassVar[str] = "The predictions get a new intercept and slope."
    prior_sd: Array = field(default_factory=DEFAULT_SD.copy)
    centre: Array | None = None
    """The mean output in training."""
    line: Line | None = None

    @classmethod
    def from_training(cls, domains: list[PredictedRows], left_out: bool) -> Self:
        """Estimate the prior from each domain's line, less its sampling variance.

        If the domains were not `left_out`, the model has seen them and they need too little change.
        The prior then has at least half the default width.
        """
        centre = np.concatenate([domain.output for domain in domains]).mean(0)
        if len(domains) == 1:
            return cls(DEFAULT_SD, centre)
        variances = np.mean([_squared_change(domain, centre) for domain in domains], 0)
        prior_sd = np.sqrt(variances.clip(0) + 0.05**2)
        return cls(prior_sd if left_out else np.maximum(prior_sd, DEFAULT_SD / 2), centre)

    def fit(self, rows: PredictedRows) -> Proposal | str:
        """Average the lines of the prior's components by their posterior probabilities."""
        if reason := too_few_labels(rows):
            return reason
        lines, log_joint = self._fit_components(rows, rows.label_counts)
        posterior = special.softmax(log_joint)
        intercept = posterior @ np.stack([line.intercept for line in lines])
        slope = posterior @ [line.slope for line in lines]
        prior_log_odds = -special.logit(next(iter(PRIOR_MIXTURE.values())))
        log_bayes_factor = np.logaddexp.reduce(log_joint[1:]) - log_joint[0] - prior_log_odds
        step = replace(self, line=Line(intercept, float(slope)))
        return Proposal(step, evidence=float(log_bayes_factor))

    def __call__(self, rows: PredictedRows) -> PredictedRows:
        assert self.line is not None
        return rows.with_output(self.line(rows.output))

    def log_likelihood(self, rows: PredictedRows, counts: Array) -> float:
        """Compute the marginal likelihood of the labels, over all the lines of the prior."""
        return float(np.logaddexp.reduce(self._fit_components(rows, counts)[1]))

    def _fit_components(self, rows: PredictedRows, counts: Array) -> tuple[list[Line], Array]:
        """Give each component's line, and its joint log-probability with the labels."""
        output = rows.output[: len(rows.y)]
        fits = [
            fit_line(output, rows.y, self.prior_sd * multiples, self.centre, counts)
            for multiples in PRIOR_MIXTURE
        ]
        log_joint = np.log(list(PRIOR_MIXTURE.values())) + [fit.log_evidence for fit in fits]
        return [fit.line for fit in fits], log_joint


def _squared_change(domain: PredictedRows, centre: Array) -> Array:
    """Estimate without bias the squares of the domain's change of intercept and of slope."""
    fit = fit_line(domain.output, domain.y, 4 * DEFAULT_SD, centre, domain.label_counts)
    intercept, covariance = fit.line.intercept + fit.line.slope * centre, fit.covariance[:-1, :-1]
    variance = covariance.diagonal().mean()
    if len(intercept) > 1:  # A constant that is added to all logits changes nothing.
        variance -= covariance.mean()
    return np.array([np.mean(intercept**2) - variance, fit.line.slope**2 - fit.covariance[-1, -1]])
