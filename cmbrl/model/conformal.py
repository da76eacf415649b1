"""Prediction intervals and sets for a new domain, by conformal prediction.

A row's score says how wrong its prediction was: the log of its absolute error over its difficulty,
or the log-odds against its class. An interval or set holds every label that scores below a
quantile. That is taken from left-out training domains, which count equally, as in hierarchical
conformal prediction (Lee, Barber and Willett, 2023). Their guarantee needs infinite intervals
when the domains are few. Here the mean coverage over domains must instead exceed the level by half
its standard error, so that few or unlike domains give wider intervals.
"""

from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import Self

import numpy as np
from scipy import special

from cmbrl.inputs.dataset import Array
from cmbrl.model.difficulty import Difficulty
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.utils.outputs import as_array, expected
from cmbrl.utils.privacy import MIN_PEOPLE, pooled_quantiles
from cmbrl.utils.rows import Rows

LEVEL = 0.9
"""The default, and that of a run's scores."""
LEVELS = np.arange(1, 1_000) / 1_000
MIN_ROWS, MAX_ROWS = 2 * MIN_PEOPLE, 20_000
"""It takes that many people, and the difficulty learns from that many rows at most."""
SMALL_DOMAIN = 20
"""A domain of this many rows counts half as much as a large one."""
MARGIN, FOLDS = 0.5, 4


@dataclass(frozen=True)
class Conformal:
    quantiles: Array
    """Of the score, at each of the `LEVELS`."""
    difficulty: Difficulty | None
    """None for classes, whose probabilities show it."""
    people: int
    domains: int
    """The number that were left out to calibrate it, which may be 0."""
    time_ordered: bool = False
    labels: int = 0
    """The number from a new domain that calibrated it again."""

    @classmethod
    def fit(cls, inputs: Array, held_out: Rows, by_domain: bool) -> Self | None:
        """Calibrate on rows whose x holds their held-out outputs. None if they are too few."""
        output, y, person = as_array(held_out.x), as_array(held_out.y), held_out.group.numpy()
        if (people := len(np.unique(person))) < MIN_ROWS:
            return None
        u = np.unique(held_out.u.numpy(), return_inverse=True)[1]
        weight = np.ones(len(u)) if held_out.weight is None else as_array(held_out.weight)
        share = weight / (np.bincount(u, weight) + SMALL_DOMAIN)[u]
        scores, difficulty = _scores(output, y), None
        if held_out.classes is None:
            difficulty, scale = _cross_fitted(inputs, output, np.exp(scores), share, person, u)
            scores -= scale
        candidates = np.unique(pooled_quantiles(scores, person, np.linspace(0, 1, 2_001)))
        coverage = _coverage(candidates, scores, share, u) * people / (people + 1)
        quantiles = candidates[np.searchsorted(coverage, LEVELS).clip(max=len(candidates) - 1)]
        domains = (int(u.max()) + 1) * by_domain
        return cls(quantiles, difficulty, people, domains, held_out.hints.time_ordered)

    def recalibrated(self, inputs: Array, output: Array, y: Array) -> Self:
        """Take the quantiles from a new domain's labels, as split conformal prediction does.

        The k-th lowest of n scores covers k / (n + 1) of later rows. Only means of a few are
        kept, so above the highest mean the quantiles rise as they did in training.
        """
        scores = _scores(output, y) - (self.difficulty(inputs, output) if self.difficulty else 0)
        ranks = np.arange(1, len(y) + 1)
        levels, means = (  # Negated, so that the highest block is the smallest.
            -pooled_quantiles(-values, ranks, (len(y) - ranks + 0.5) / len(y))
            for values in (ranks / (len(y) + 1), scores)
        )
        rise = (self.quantiles - np.interp(levels[-1], LEVELS, self.quantiles)).clip(0)
        return replace(self, quantiles=np.interp(LEVELS, levels, means) + rise, labels=len(y))

    def regions(self, inputs: Array, output: Array, level: float) -> Array:
        """Give each row the two ends of its interval, or whether each class is in its set."""
        limit = self.quantiles[np.searchsorted(LEVELS[:-1], level - 1e-9)]
        if self.difficulty is None:
            return (_against(output) <= limit) | (output == output.max(1, keepdims=True))
        return output + np.exp(limit + self.difficulty(inputs, output))[:, None] * [-1, 1]

    def caveat(self, level: float) -> str:
        """Say what the calibration can promise, unless that is the level."""
        kind = f"{100 * level:g}% {'sets' if self.difficulty is None else 'intervals'}"
        cure = "Labels from the new domain, given to adapt, calibrate them there."
        rows = self.labels or self.people
        if level > (highest := min(1 - MIN_PEOPLE / 2 / rows, LEVELS[-1])):
            basis = f"{rows:,} {'labels' if self.labels else 'rows or groups'}"
            return f"The {kind} may fall short: {basis} calibrate a level up to {highest:.1%}."
        if self.labels:
            return ""
        if not self.domains:
            return (
                f"The {kind} hold for more rows of the training domains, and may fall short in a "
                f"new one, since this model was trained with no domain left out. {cure}"
            )
        if self.time_ordered:
            return (
                f"The {kind} were calibrated on {self.domains} past period"
                f"{'s' * (self.domains > 1)}, and hold only if the next brings no larger change. "
                f"{cure}"
            )
        if self.domains < (needed := ceil(level / (1 - level) - 1e-9)):
            return (
                f"The {kind} are an estimate from {self.domains} training domains, where a "
                f"guarantee takes {needed:,}. In new domains like those, theory promises only "
                f"about {level * self.domains / (self.domains + 1):.0%} on average. {cure}"
            )
        return ""

    def save(self, folder: Path) -> None:
        save_parts(folder, "conformal", **vars(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**load_parts(folder, "conformal", [Difficulty], required=True))


def _against(output: Array) -> Array:
    return -special.logit(expected(output).clip(1e-15, 1 - 1e-15))


def _scores(output: Array, y: Array) -> Array:
    if output.shape[1] == 1:
        return np.log(np.abs(y - output[:, 0]) + 1e-9)
    return _against(output)[np.arange(len(y)), y]


def _cross_fitted(
    inputs: Array, output: Array, error: Array, share: Array, person: Array, u: Array
) -> tuple[Difficulty, Array]:
    """Learn the difficulty, and give each row that of a fit without its domain, or its group."""

    def fit(rows: Array) -> Difficulty:
        index = rows.nonzero()[0][:: rows.sum() // MAX_ROWS + 1]
        return Difficulty.fit(*(part[index] for part in (inputs, output, error, share, person)))

    whole, fold = fit(np.ones(len(u), dtype=bool)), (u if u.any() else person) % FOLDS
    scale = whole(inputs, output)
    for own in (fold == number for number in np.unique(fold)):
        if len(np.unique(person[~own])) >= MIN_PEOPLE:
            scale[own] = fit(~own)(inputs[own], output[own])
    return whole, scale


def _coverage(candidates: Array, scores: Array, share: Array, u: Array) -> Array:
    """Compute each candidate's mean coverage over the domains, less the margin."""
    counts = np.bincount(u, share)
    each = np.zeros((len(candidates) + 1, len(counts)))
    np.add.at(each, (np.searchsorted(candidates, scores), u), share / counts[u])
    each, counts = each.cumsum(0)[:-1], counts / counts.sum()
    mean = each @ counts
    variance = np.square(each - mean[:, None]) @ counts / max(1 / (counts @ counts) - 1, 1)
    return np.maximum.accumulate(mean - MARGIN * variance**0.5)
