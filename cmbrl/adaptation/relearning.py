"""Learn without labels how the shortcuts follow the label in a new domain.

In training, a model learns to predict the label from the shortcuts alone. Its outputs are a few
features s, whatever form the shortcuts have. If s and the stable prediction p are independent
given y, then

    P(s | rest) = sum over y of p(y) P(s | y),

so p serves as a noisy label (Eastwood et al., 2023). The step maximises that likelihood, with
P(s | y) = q(y | s) P(s) / q(y), a logistic model q, and the rows' own distribution as P(s). Here y
is a *level* of the label: a class, or one of the bins of a number.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from scipy import special

from cmbrl.adaptation.label_shift import WIDE_PRIOR, ClassLevels
from cmbrl.adaptation.step import (
    MIN_ROWS,
    SIGNIFICANCE,
    PredictedRows,
    Proposal,
    log_likelihood_ratio,
)
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.profile import Span
from cmbrl.learners.base import Ensemble
from cmbrl.learners.boosting import BoostingLearner
from cmbrl.predictor.predictor import Predictor
from cmbrl.shortcuts.findings import Finding
from cmbrl.utils.calibration import fit_line
from cmbrl.utils.folds import Splits
from cmbrl.utils.linear import residuals, ridge
from cmbrl.utils.outputs import as_array, normal_scores, observed
from cmbrl.utils.privacy import pooled_quantiles
from cmbrl.utils.rows import Rows

BINS, KNOTS = 24, 33
MAX_SUSPECTS = 12
"""The audit watches no more."""
MIN_CORRELATION = 0.1
"""A smaller correlation counts as none, and so does a smaller change of one."""
FEATURE_SD, VALUE_SD = 1.0, 0.2
"""The prior standard deviations of the weights of the features, and of the shortcuts' values."""
MAY_BE_A_CAUSE = (
    "Training kept it, so it may be a cause, which relearning would distort. Labels would decide."
)


@dataclass(frozen=True)
class NumberLevels:
    """The probabilities of a number's bins, by a Gaussian copula of it and the prediction."""

    knots: Array
    """Evenly spaced quantiles of the prediction."""
    correlation: float
    values: Array
    """The mean of the label in each bin."""
    slope: float
    intercept: float
    """They give the label's regression on the prediction."""

    @classmethod
    def fit(cls, output: Array, y: Array, person: Array) -> Self:
        knots = pooled_quantiles(output[:, 0], person, _midpoints(KNOTS))
        scores = _normal_scores_among(knots, output)
        correlation = np.mean(scores * normal_scores(y)) / max(scores.std(), 1e-6)
        correlation = float(np.clip(correlation, 0, 0.995))
        values = pooled_quantiles(y, person, _midpoints(20 * BINS)).reshape(BINS, -1).mean(1)
        line = fit_line(output, y, WIDE_PRIOR).line
        return cls(knots, correlation, values, 1 + line.slope, float(line.intercept[0]))

    @property
    def codes(self) -> Array:
        return special.ndtri(_midpoints(BINS))[None]

    def probabilities(self, output: Array) -> Array:
        edges = special.ndtri(np.linspace(0, 1, BINS + 1))
        mean = self.correlation * _normal_scores_among(self.knots, output)[:, None]
        return np.diff(special.ndtr((edges - mean) / (1 - self.correlation**2) ** 0.5)) + 1e-9

    def of_labels(self, y: Array) -> Array:
        distance = np.abs(y[:, None] - self.values)
        nearest = np.isclose(distance, distance.min(1, keepdims=True))
        return nearest / nearest.sum(1, keepdims=True)

    def updated(self, output: Array, evidence: Array) -> Array:
        before = self.probabilities(output)
        after = special.softmax(np.log(before) + evidence, axis=1)
        return self.slope * output + self.intercept + ((after - before) @ self.values)[:, None]


def _midpoints(count: int) -> Array:
    return (np.arange(count) + 0.5) / count


def _normal_scores_among(knots: Array, output: Array) -> Array:
    """Give each prediction its normal score. Equal knots share the mean of theirs."""
    distinct, index = np.unique(knots, return_inverse=True)
    scores = np.bincount(index, special.ndtri(_midpoints(KNOTS))) / np.bincount(index)
    return np.interp(output[:, 0], distinct, scores)


@dataclass(frozen=True)
class SuspectCorrelations:
    """How one suspected shortcut correlated with the rest of the prediction."""

    finding: int
    """Its position among the predictor's findings."""
    inputs: list[int]
    """Its positions among the shortcuts' values."""
    correlations: list[float]
    """One for each training domain or, after relearning, that of the new domain."""

    def has_changed(self, now: float, rows: float) -> bool:
        """Test whether the correlation in that many independent rows is unlike all of these."""
        before = self.correlations
        span = Span(float(np.mean(before)), min(before), max(before))
        return span.excludes(now, rows**-0.5, MIN_CORRELATION)

    def remaining(self, now: float) -> float:
        """Give a correlation as a share of the usual one, which is negative if it has reversed."""
        usual = float(np.mean(self.correlations))
        return now / usual if abs(usual) > MIN_CORRELATION else 1.0


@dataclass(frozen=True)
class ShortcutModel:
    """Boosted trees and a ridge regression that predict the label from the shortcuts alone."""

    columns: list[int]
    """The latents that are shortcuts themselves."""
    axes: Array
    """(all latents, axes): the directions that are."""
    trees: Ensemble
    linear: Array
    leak: Array
    """(features, outputs): the regression of the model's outputs on the features, given y."""
    levels: ClassLevels | NumberLevels
    """Calibrated for the stable outputs, which are those without that leak."""
    suspects: list[SuspectCorrelations]

    @classmethod
    def fit(
        cls, predictor: Predictor, findings: list[int], rows: Rows, others: PredictedRows, seed: int
    ) -> Self | None:
        """Learn the features from `rows`, and their leak into the outputs from `others`."""
        found = {i: predictor.findings[i] for i in findings}
        named = {i: own.latents for i, own in found.items() if own.kind == "column"}
        columns = sorted({latent for latents in named.values() for latent in latents})
        inputs = {i: [columns.index(latent) for latent in own] for i, own in named.items()}
        axes = np.zeros((rows.x.shape[1], 0))
        if directions := [i for i, own in found.items() if own.is_spread]:
            axes = np.zeros((rows.x.shape[1], predictor.axes.shape[1]))
            axes[predictor.blanket or []] = as_array(predictor.axes)
            inputs = {directions[0]: [len(columns) + i for i in range(axes.shape[1])]} | inputs
        if not (columns or axes.size):
            return None
        values = _values(as_array(rows.x), columns, axes)
        label = as_array(rows.y) if rows.classes else normal_scores(as_array(rows.y))
        rows = replace(rows, x=torch.tensor(values).float(), y=torch.tensor(label).to(rows.y))
        trees = BoostingLearner(30, 0.3, 4, max_bin=32).fit(rows, Splits.whole(rows), seed).ensemble
        linear = ridge(values - values.mean(0), observed(label, rows.classes or 1), 10)
        linear *= 2 if rows.classes else 1  # Near 50%, a logit moves twice as far as a probability.

        features, y = _features(trees, linear, _values(others.z, columns, axes)), others.y
        given = observed(y, rows.classes) if rows.classes else np.vander(normal_scores(y), 4)
        leak = ridge(residuals(features, given), residuals(others.output, given), len(y) / 100)
        stable, person = others.output - features @ leak, others.design.person
        levels = ClassLevels.fit(stable, y) if rows.classes else NumberLevels.fit(stable, y, person)
        suspects = [SuspectCorrelations(i, own, []) for i, own in inputs.items()]
        return cls(columns, axes, trees, linear, leak, levels, suspects[:MAX_SUSPECTS])

    @property
    def latents(self) -> list[int]:
        return sorted({*self.columns, *np.flatnonzero(self.axes.any(1)).tolist()})

    def covers(self, finding: Finding) -> bool:
        if finding.is_spread:
            return bool(self.axes.size)
        return finding.kind == "column" and set(finding.latents) <= set(self.columns)

    def split(self, rows: PredictedRows) -> tuple[Array, Array, Array]:
        """Give the shortcuts' values, their features, and the stable outputs."""
        values = _values(rows.z, self.columns, self.axes)
        features = _features(self.trees, self.linear, values)
        return values, features, rows.output - features @ self.leak

    def correlations(self, rows: PredictedRows) -> list[float]:
        """Correlate each suspect's part in the trees' prediction with the stable outputs.

        As everywhere in the audit, the rows count without their weights.
        """
        values, features, stable = self.split(rows)
        stable, found = _centred(stable), []
        for suspect in self.suspects:
            without = values.copy()
            without[:, suspect.inputs] = 0
            part = features - _features(self.trees, self.linear, without)
            part = _centred(part[:, : stable.shape[1]])
            norms = np.linalg.norm(part) * np.linalg.norm(stable)
            found.append(float((part * stable).sum() / (norms + 1e-9)))
        return found

    def measured_in(self, domains: list[PredictedRows]) -> Self:
        """Record the suspects' correlations in those domains, for the audit to compare with."""
        found = np.transpose([self.correlations(domain) for domain in domains]).tolist()
        pairs = zip(self.suspects, found, strict=True)
        return replace(self, suspects=[replace(own, correlations=new) for own, new in pairs])


def _values(z: Array, columns: list[int], axes: Array) -> Array:
    return np.hstack([z[:, columns], z @ axes])


def _features(trees: Ensemble, linear: Array, values: Array) -> Array:
    return np.hstack([as_array(trees.outputs(torch.tensor(values).float())), values @ linear])


def _centred(output: Array) -> Array:
    """Centre each column and, for logits, each row, whose level means nothing."""
    if output.shape[1] > 1:
        output = output - output.mean(1, keepdims=True)
    return output - output.mean(0)


def fit_likelihood_ratio(
    features: Array, p: Array, codes: Array, prior_sd: Array, counts: Array
) -> tuple[Array, Array, float]:
    """Maximise the likelihood above, given the probabilities `p` of the levels.

    `prior_sd` has an entry for each feature. `counts` says how many independent rows each row
    counts as. Returns the weights and the bias of log P(s | y) - log P(s) for each level, and what
    they add to the penalised log-likelihood.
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
    return weights, bias, -fit.fun * size


@dataclass(frozen=True)
class Relearning:
    """The step that puts the shortcuts back to use, with their meaning in the new domain."""

    name: ClassVar[str] = "shortcut"
    effect: ClassVar[str] = "The model uses it by what these rows show it to mean here."
    shortcut: ShortcutModel
    kept: bool = False
    """Whether training kept one of the suspects. Only a reversal then shows it to be no cause."""
    weights: Array | None = None
    """Of the features and the values, in the log-likelihood ratio of each level."""
    bias: Array | None = None

    def fit(self, rows: PredictedRows) -> Proposal | str:
        if reason := rows.too_few_rows():
            return reason
        # A few labels only judge the result. More are learnt from too, and cross-validated.
        labelled = np.arange(len(rows.y) if rows.labelled.design.people > MIN_ROWS else 0)
        if not (step := self._fitted(rows, labelled)):
            return "These rows show no link between it and the label."
        after, odd = step(rows), rows.design.index[labelled] % 2 == 1
        for half in (odd, ~odd) if len(labelled) else ():
            other = self._fitted(rows, labelled[~half])
            after.output[labelled[half]] = (other(rows) if other else rows).output[labelled[half]]
        step = replace(step, shortcut=self.shortcut.measured_in([rows]))
        size = rows.design.counts(after.inputs, rows.output).sum()
        pairs = zip(self.shortcut.suspects, self.shortcut.correlations(rows), strict=True)
        all_reversed = all(
            own.has_changed(now, size) and own.remaining(now) < -1 / 4 for own, now in pairs
        )
        doubt = MAY_BE_A_CAUSE if self.kept and not all_reversed else ""
        return Proposal(step, after, log_likelihood_ratio(after, rows), doubt)

    def __call__(self, rows: PredictedRows) -> PredictedRows:
        values, features, stable = self.shortcut.split(rows)
        log_ratio = np.hstack([features, values]) @ self.weights + self.bias
        output = self.shortcut.levels.updated(stable, log_ratio)
        return replace(rows, inputs=np.hstack([rows.inputs, values]), output=output)

    def _fitted(self, rows: PredictedRows, labelled: Array) -> Self | None:
        """Fit with those rows' labels, and shrink by what chance gains. None unless significant."""
        (values, features, stable), levels = self.shortcut.split(rows), self.shortcut.levels
        p = levels.probabilities(stable)
        if len(labelled):
            p[labelled] = levels.of_labels(rows.y[labelled])
        counts, codes = rows.design.counts(features, rows.output), levels.codes
        outcomes, count = max(len(codes) - 1, 1), values.shape[1]
        prior_sd = np.full(features.shape[1], FEATURE_SD)
        weights, bias, gain = fit_likelihood_ratio(features, p, codes, prior_sd, counts)
        weights, degrees = np.pad(weights, ((0, count), (0, 0))), 2 * outcomes**2
        if count > 1:  # Shortcuts that have changed in different ways need weights of their own.
            prior_sd = np.append(prior_sd, np.full(count, VALUE_SD))
            wider = fit_likelihood_ratio(np.hstack([features, values]), p, codes, prior_sd, counts)
            if wider[2] - gain > 2 * count * outcomes:
                (weights, bias, gain), degrees = wider, degrees + count * outcomes
        if special.chdtrc(degrees, max(2 * gain, 0)) > SIGNIFICANCE:
            return None
        shrinkage = 1 - degrees / (2 * gain)
        return replace(self, weights=shrinkage * weights, bias=shrinkage * bias)
