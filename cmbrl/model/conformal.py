"""Prediction intervals and sets for a new domain, by conformal prediction.

A row's score says how wrong its prediction was: the log of its absolute error over its difficulty,
or the log-odds against its class. An interval or set holds every label that scores below a
quantile of the held-out scores. docs/method.md describes the method. In short:

- Left-out domains count equally, as in hierarchical conformal prediction (Lee, Barber and Willett,
  2023). Their guarantee needs infinite intervals when the domains are few. Here the mean coverage
  over the domains must instead exceed the level by half its standard error.
- Rows count by their weights, and the new row as one more person of the typical weight.
- The quantile is no lower than that of the final model's own scores. Where predictions take few
  values, held-out scores scatter about each, and a quantile within such a cluster could miss all
  the rows that share it.
"""

from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from cmbrl.adaptation.step import PredictedRows
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.profile import CLIP
from cmbrl.storage.parts import Record
from cmbrl.utils.folds import in_latest_period
from cmbrl.utils.groups import Design
from cmbrl.utils.outputs import as_array, expected
from cmbrl.utils.privacy import MIN_PEOPLE, pooled_quantiles
from cmbrl.utils.rows import Rows

LEVEL = 0.9
"""The default, and that of a run's scores."""
LEVELS = np.arange(1, 1_000) / 1_000
MIN_CALIBRATION_PEOPLE = 2 * MIN_PEOPLE
SMALL_DOMAIN = 20
"""A domain of this many people counts half as much as a large one."""
ROUNDING = 1e-4
"""Scores this close tie. In single precision an output varies a little with its batch."""
COARSE = 0.25
"""The scores of the few people above the highest mean are rounded up to a multiple of this."""
KNOTS, MAX_COLUMNS, MAX_ROWS, FOLDS = 5, 64, 20_000, 4
"""The sizes of the regression that predicts a row's difficulty."""


@dataclass(frozen=True)
class Difficulty:
    """How large a row's error is likely to be, by which its prediction interval is scaled.

    It is a gamma regression of the held-out absolute errors on a linear spline of the prediction,
    and on the inputs that correlate most with them.
    """

    ends: Array
    """Of the spline."""
    columns: list[int]
    weights: Array
    """The last is the intercept."""
    limits: Array
    """No row is taken to be easier or harder than nearly all training rows."""

    @classmethod
    def fit(cls, inputs: Array, output: Array, error: Array, design: Design) -> Self:
        from sklearn.linear_model import GammaRegressor

        share = design.weight / design.weight.sum()
        covariances = (share * (error - share @ error)) @ inputs.clip(-CLIP, CLIP)
        columns = np.argsort(-np.abs(covariances), kind="stable")[:MAX_COLUMNS].tolist()
        ends = pooled_quantiles(output[:, 0], design.person, [0.02, 0.98])
        features = _difficulty_features(inputs[:, columns], output, ends)
        centre = share @ features
        features -= centre
        slopes = GammaRegressor(alpha=0.1).fit(features, error, share).coef_
        limits = pooled_quantiles(features @ slopes, design.person, [0.01, 0.99])
        return cls(ends, columns, np.append(slopes, -centre @ slopes), limits)

    def __call__(self, inputs: Array, output: Array) -> Array:
        """Compute the logarithm of each row's scale, which is 0 on average."""
        features = _difficulty_features(inputs[:, self.columns], output, self.ends)
        return (features @ self.weights[:-1] + self.weights[-1]).clip(*self.limits)


@dataclass(frozen=True)
class Conformal:
    """The calibration of a model's prediction intervals or sets, for every level."""

    quantiles: Array
    """Of the score, at each of the `LEVELS`."""
    difficulty: Difficulty | None
    """None for classes, whose probabilities show it."""
    people: int
    """Their effective number, as for `labels`."""
    domains: int
    """The number that were left out to calibrate it, which may be 0."""
    time_ordered: bool = False
    labels: int = 0
    """The number from a new domain that calibrated it again."""

    @classmethod
    def fit(
        cls, inputs: Array, held_out: Rows, by_domain: bool, final: Array | None = None
    ) -> Self | None:
        """Calibrate on rows whose x holds their held-out outputs. None if they are too few.

        `final` holds their outputs from the model that will predict, if that is another.
        """
        output, y, design = as_array(held_out.x), as_array(held_out.y), Design.of_rows(held_out)
        if design.people < MIN_CALIBRATION_PEOPLE:
            return None
        u = np.unique(held_out.u.numpy(), return_inverse=True)[1]
        design = _by_domain(design, u)
        scores, difficulty = _scores(output, y), None
        if held_out.classes is None:
            difficulty, scale = _cross_fitted(inputs, output, np.exp(scores), design, u)
            scores -= scale
        quantiles = _quantiles(scores, design, u)
        periods = held_out.hints.time_ordered
        if final is not None:
            # Among periods, the final model is meant for the latest alone.
            rows = in_latest_period(held_out.u).numpy() if periods else slice(None)
            own = _scores(final, y) - (difficulty(inputs, final) if difficulty else 0)
            if design[rows].people >= MIN_CALIBRATION_PEOPLE:
                quantiles = np.maximum(quantiles, _quantiles(own[rows], design[rows], u[rows]))
        domains = int(u.max()) + 1 if by_domain else 0
        return cls(
            quantiles + ROUNDING, difficulty, round(design.effective_size()), domains, periods
        )

    def recalibrated(self, labelled: PredictedRows, held_out: Array) -> Self:
        """Take the quantiles from a new domain's labels, as split conformal prediction does."""
        found = []
        for output in (held_out, labelled.output):
            scale = self.difficulty(labelled.inputs, output) if self.difficulty else 0
            found.append(self._interpolated(_scores(output, labelled.y) - scale, labelled.design))
        labels = round(labelled.design.effective_size())
        return replace(self, quantiles=np.max(found, 0) + ROUNDING, labels=labels)

    def _interpolated(self, scores: Array, design: Design) -> Array:
        """Estimate the quantiles from a few labels.

        The k-th lowest of n scores covers k / (n + 1) of later rows. Only means of a few people and
        a coarse upper bound are kept, and the quantiles lie on the lines between them. Above the
        highest mean they rise at least as they did in training. One that falls on tied scores is
        rounded up, to hold them all.
        """
        order = scores.argsort(kind="stable")
        scores, design = scores[order], design[order]
        counts = design.counts()
        covered = counts.cumsum() / (counts.sum() + 1)
        levels, means = _block_means(covered, design), _block_means(scores, design)
        limits = _candidates(scores, means)
        rise = (self.quantiles - np.interp(levels[-1], LEVELS, self.quantiles)).clip(0)
        quantiles = np.maximum(
            np.interp(LEVELS, levels, means) + rise,
            np.interp(LEVELS, np.append(levels, covered[-1]), np.append(means, limits[-1])),
        )
        exact = scores[np.searchsorted(covered[:-1], LEVELS - 1e-9)]
        first = np.searchsorted(scores, exact - ROUNDING)
        last = np.searchsorted(scores, exact + ROUNDING) - 1
        person_changes = np.append(0, np.diff(design.person) != 0).cumsum()
        tied = person_changes[last] > person_changes[first]
        above = limits[np.searchsorted(limits[:-1], exact - ROUNDING / 2)]
        return np.maximum.accumulate(np.where(tied, np.maximum(quantiles, above), quantiles))

    def regions(self, inputs: Array, output: Array, level: float) -> Array:
        """Give each row the two ends of its interval, or whether each class is in its set."""
        limit = self.quantiles[np.searchsorted(LEVELS[:-1], level - 1e-9)]
        if self.difficulty is None:
            return (_log_odds_against(output) <= limit) | (output == output.max(1, keepdims=True))
        return output + np.exp(limit + self.difficulty(inputs, output))[:, None] * [-1, 1]

    def caveat(self, level: float) -> str:
        """Say what the calibration can promise, unless that is the level."""
        kind = f"{100 * level:g}% prediction {'sets' if self.difficulty is None else 'intervals'}"
        advice = "To calibrate them for a new domain, adapt the model with labelled rows from it."
        rows = self.labels or self.people
        highest = np.clip(1 - MIN_PEOPLE / 2 / rows, 0, LEVELS[-1])
        if level > highest:
            return (
                f"The {kind} may fall short: the equivalent of {rows:,} independent "
                f"{'labels' if self.labels else 'rows'} calibrates a level up to {highest:.1%}."
            )
        if self.labels:
            return ""
        if not self.domains:
            return (
                f"The {kind} hold for more rows of the training domains, and may fall short in a "
                f"new one, since this model was trained with no domain left out. {advice}"
            )
        if self.time_ordered:
            periods = "1 past period" if self.domains == 1 else f"{self.domains} past periods"
            return (
                f"The {kind} were calibrated on {periods}, and hold only if the next brings no "
                f"larger change. {advice}"
            )
        needed = ceil(level / (1 - level) - 1e-9)
        if self.domains < needed:
            return (
                f"The {kind} were calibrated on {self.domains} training domains, where a guarantee "
                f"takes {needed:,}. In a new domain they may hold the true label for only about "
                f"{level * self.domains / (self.domains + 1):.0%} of the rows. {advice}"
            )
        return ""


CONFORMAL = Record("conformal", Conformal, [Difficulty])


def _log_odds_against(output: Array) -> Array:
    return -special.logit(expected(output).clip(1e-15, 1 - 1e-15))


def _scores(output: Array, y: Array) -> Array:
    if output.shape[1] == 1:
        return np.log(np.abs(y - output[:, 0]) + 1e-5)
    return _log_odds_against(output)[np.arange(len(y)), y]


def _by_domain(design: Design, u: Array) -> Design:
    """Scale the weights so that the domains count equally, and the small ones less."""
    counts = np.empty(len(u))
    for rows in pd.Series(u).groupby(u).indices.values():
        own = design[rows].counts()
        counts[rows] = own / (own.sum() + SMALL_DOMAIN)
    return replace(design, weight=counts)


def _difficulty_features(inputs: Array, output: Array, ends: Array) -> Array:
    place = ((output - ends[0]) / (np.ptp(ends) + 1e-9)).clip(0, 1) * (KNOTS - 1)
    spline = 2 * (1 - np.abs(place - np.arange(KNOTS))).clip(0)
    return np.hstack([spline, inputs.clip(-CLIP, CLIP) / max(inputs.shape[1], 1) ** 0.5])


def _cross_fitted(
    inputs: Array, output: Array, error: Array, design: Design, u: Array
) -> tuple[Difficulty, Array]:
    """Learn the difficulty, and give each row that of a fit without its domain, or its group."""

    def fit(chosen: Array) -> Difficulty:
        rows = np.flatnonzero(chosen)[:: chosen.sum() // MAX_ROWS + 1]
        return Difficulty.fit(inputs[rows], output[rows], error[rows], design[rows])

    whole = fit(np.ones(len(u), dtype=bool))
    scale = whole(inputs, output)
    fold = (u if u.any() else design.person) % FOLDS
    for held in (fold == number for number in np.unique(fold)):
        if design[~held].people >= MIN_PEOPLE:
            scale[held] = fit(~held)(inputs[held], output[held])
    return whole, scale


def _block_means(ordered: Array, design: Design) -> Array:
    """Replace rising values by means of a few people. The highest block is the smallest."""
    places = (np.arange(len(ordered), 0, -1) - 0.5) / len(ordered)
    return -pooled_quantiles(-ordered[::-1], design.person[::-1], places)


def _candidates(scores: Array, means: Array) -> Array:
    """List the limits that may be stored: means of several people, and coarse steps above them."""
    highest = scores[scores > means.max() + ROUNDING / 2]
    return np.unique(np.append(means, np.ceil(highest / COARSE) * COARSE))


def _quantiles(scores: Array, design: Design, u: Array) -> Array:
    """Find for each of the `LEVELS` the lowest limit that covers it, with a new person counted."""
    means = pooled_quantiles(scores, design.person, np.linspace(0, 1, 2_001))
    limits, people = _candidates(scores, means), design.effective_size()
    u = np.unique(u, return_inverse=True)[1]
    coverage = _coverage(limits + ROUNDING / 2, scores, design.weight, u) * people / (people + 1)
    return limits[np.searchsorted(coverage[:-1], LEVELS)]


def _coverage(candidates: Array, scores: Array, weight: Array, u: Array) -> Array:
    """Compute each candidate's mean coverage over the domains, less half its standard error."""
    totals = np.bincount(u, weight)
    by_domain = np.zeros((len(candidates) + 1, len(totals)))
    np.add.at(by_domain, (np.searchsorted(candidates, scores), u), weight / totals[u])
    by_domain = by_domain.cumsum(0)[:-1]
    shares = totals / totals.sum()
    mean = by_domain @ shares
    variance = np.square(by_domain - mean[:, None]) @ shares / max(1 / (shares @ shares) - 1, 1)
    return np.maximum.accumulate(mean - variance**0.5 / 2)
