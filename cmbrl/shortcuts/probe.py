"""Learn a nuisance from the few rows in which it is known, to estimate it in all the others.

Everything is centred within each class first. Otherwise the probe would guess the nuisance from the
label, and weights that follow it would take out the label's own signal.
"""

from dataclasses import replace

import torch
from scipy import special
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn.functional import one_hot

from cmbrl.nn.cells import weights_of
from cmbrl.shortcuts.balancing import borders_of
from cmbrl.utils.groups import Groups
from cmbrl.utils.nuisance import Nuisance, Probe
from cmbrl.utils.outputs import normal_scores
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

MAX_ROWS, MAX_COLUMNS = 6_000, 256
"""The probe learns from so many rows, and reads so many principal components."""
FOLDS, LEVEL = 4, 0.01
PRIOR_ROWS = 50
"""The ridge penalty, as a number of rows."""
ROUNDS = (0, 8)
"""Of self-training. Cross-validation chooses."""


def with_scores(nuisance: Nuisance, training: Rows, others: list[Rows], seed: int) -> Nuisance:
    """Learn from the training rows, and estimate the nuisance in those and the others."""
    unknown = nuisance.columns(training.origin)[:, 0].isnan()
    if not any(nuisance.columns(rows.origin).isnan().any() for rows in (training, *others)):
        return nuisance
    order = torch.randperm(len(training), generator=torch_generator(seed, "probe"))
    known, rest = (order[unknown[order] == own][:MAX_ROWS] for own in (False, True))
    problem = _Problem(nuisance, training.take(torch.cat([known, rest])[: 3 * MAX_ROWS // 2]))
    tried = {rounds: problem.held_out(rounds) for rounds in ROUNDS[: 1 + nuisance.has_indicators]}
    rounds = max(tried, key=lambda own: problem.correlation(tried[own]))
    scores = torch.zeros(len(nuisance.values), problem.target.shape[1])
    weights = problem.basis @ problem.fit(torch.arange(len(known)), rounds)
    for rows in (training, *others):
        scores[rows.origin] = rows.x @ weights
    own = scores[training.origin]
    scores = (scores - own.mean(0)) / own.std(0).clamp(min=1e-12)
    z = z_scores(*problem.pair(tried[rounds]), problem.known).sum() / scores.shape[1] ** 0.5
    quality, with_half = map(problem.quality, (tried[rounds], problem.held_out(rounds, share=0.5)))
    measure = "an AUROC" if nuisance.has_indicators else "a correlation"
    probe = Probe(
        int((~unknown).sum()), measure, quality, with_half, bool(special.ndtr(-float(z)) < LEVEL)
    )
    return replace(nuisance, scores=scores * probe.is_useful, probe=probe)


def label_indicators(rows: Rows) -> Tensor:
    """Give an indicator of each class, or of each bin of a number."""
    borders = borders_of(rows)
    y = rows.y.cpu() if borders is None else torch.bucketize(rows.y.cpu(), borders)
    return one_hot(y.unique(return_inverse=True)[1]).float()


def label_columns(rows: Rows) -> Tensor:
    """Give those indicators, and a number itself too."""
    given = label_indicators(rows)
    return given if rows.classes else torch.cat([given, rows.y.cpu()[:, None]], 1)


def regression(values: Tensor, given: Tensor, rows: Rows) -> Tensor:
    """Give the coefficients of least squares under the rows' weights, in double precision."""
    weighted = (given.double() * weights_of(rows).cpu()[:, None]).T
    inverse = torch.linalg.pinv(weighted @ given.double(), rtol=1e-9, hermitian=True)
    return inverse @ ((weighted.to(values) @ values).double())


def explained(values: Tensor, given: Tensor, rows: Rows) -> float:
    """Give the share of the variance of `values` that a regression on `given` explains."""
    weight = weights_of(rows).cpu()
    values, given = (own.double() - weight @ own.double() for own in (values, given))
    left = values - given @ regression(values, given, rows)
    total, unexplained = (float(weight @ own.square().sum(1)) for own in (values, left))
    return 1 - unexplained / total if total > 1e-12 else 0.0


def within_label(values: Tensor, rows: Rows) -> Tensor:
    """Take from some columns what the label explains of them."""
    given = label_columns(rows)
    return values - given.to(values) @ regression(values, given, rows).to(values)


def correlations(first: Tensor, second: Tensor, rows: Rows) -> Tensor:
    """Correlate centred columns pair by pair, under the rows' weights."""
    root = weights_of(rows).sqrt()[:, None]
    return torch.cosine_similarity(root * first, root * second, dim=0)


def z_scores(first: Tensor, second: Tensor, rows: Rows) -> Tensor:
    """Give those correlations in standard errors. Groups and weights count as fewer rows."""
    weight, products = weights_of(rows), (first * second).double()
    inflation = Groups(rows.group).design_effect(weight[:, None] * (products - weight @ products))
    return correlations(first, second, rows) / (weight.square().sum() * inflation).sqrt()


class _Problem:
    """The rows in which the nuisance is known come first."""

    def __init__(self, nuisance: Nuisance, rows: Rows) -> None:
        self.rows, self.is_category = rows, nuisance.has_indicators
        self.weight = weights_of(rows).float()[:, None] * len(rows)
        target = nuisance.columns(rows.origin)
        self.target = target[~target[:, 0].isnan()]
        if nuisance.levels is None:
            self.target = normal_scores(self.target).float()
        centred = within_label(rows.x, rows)
        if centred.shape[1] > MAX_ROWS // 2:
            _, values, vectors = torch.linalg.svd(centred[: MAX_ROWS // 4], full_matrices=False)
            variances, basis = values**2 / (MAX_ROWS // 4), vectors.T
        else:
            variances, basis = (
                v.flip(-1) for v in torch.linalg.eigh(centred.T @ centred / len(rows))
            )
        self.variances, self.basis = variances[:MAX_COLUMNS].clamp(min=1e-9), basis[:, :MAX_COLUMNS]
        self.x, self.centred, self.classes = (
            rows.x @ self.basis,
            centred @ self.basis,
            label_indicators(rows),
        )
        self.known = rows.take(torch.arange(len(self.target)))

    def fit(self, known: Tensor, rounds: int) -> Tensor:
        """Fit a ridge regression, and then refit it to its own guesses for all the rows."""
        both = within_label(
            torch.cat([self.x[known], self.target[known]], 1), self.rows.take(known)
        )
        both *= (self.weight[known] / self.weight[known].mean()).sqrt()
        x, target = both.split([self.x.shape[1], self.target.shape[1]], 1)
        ridge = self.variances.mean()
        weights = torch.linalg.solve(
            x.T @ x + PRIOR_ROWS * ridge * torch.eye(x.shape[1]), x.T @ target
        )
        for _ in range(rounds):
            guesses = self.weight * self._posterior(self.x @ weights, known)
            weights = (
                self.centred.T @ guesses / len(guesses) / (self.variances + ridge / 10)[:, None]
            )
        return weights

    def _posterior(self, scores: Tensor, known: Tensor) -> Tensor:
        """Fit a normal to each level's scores by EM, with each class's own shares of the levels."""
        truth = torch.cat([1 - self.target[known].sum(1, keepdim=True), self.target[known]], 1)
        scores = (scores - scores.mean(0)) / scores.std(0).clamp(min=1e-12)
        p = scores.new_zeros(len(scores), truth.shape[1]).index_copy(0, known, truth)
        for _ in range(5):
            p = self.weight * p
            means = p.T @ scores / p.sum(0)[:, None].clamp(min=1e-6)
            scatter = (scores.T * p.sum(1)) @ scores - (means.T * p.sum(0)) @ means
            slopes = torch.linalg.solve(scatter / p.sum() + 1e-2 * torch.eye(len(scatter)), means.T)
            shares = self.classes @ (self.classes.T @ p + 1).log()
            p = (shares + scores @ slopes - (means * slopes.T).sum(1) / 2).softmax(1)
            p = p.index_copy(0, known, truth)
        return p[:, 1:]

    def held_out(self, rounds: int, share: float = 1.0) -> Tensor:
        """Score each known row by a fit on that share of the rows of other folds, and groups."""
        fold = self.known.group.unique(return_inverse=True)[1] % FOLDS
        scores = torch.zeros_like(self.target)
        for number in fold.unique():
            others = (fold != number).nonzero()[:, 0]
            own = self.centred @ self.fit(others[: max(round(share * len(others)), 1)], rounds)
            scores[fold == number] = (own / own.std(0).clamp(min=1e-12))[: len(fold)][
                fold == number
            ]
        return scores

    def pair(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Give the known rows' scores and the truth, each less what the label explains."""
        return within_label(scores, self.known), within_label(self.target, self.known)

    def correlation(self, scores: Tensor) -> float:
        return float(correlations(*self.pair(scores), self.known).mean())

    def quality(self, scores: Tensor) -> float:
        """Give the correlation or, for a category, the AUROC among pairs of the same class."""
        if not self.is_category:
            return self.correlation(scores)
        wins = pairs = 0.0
        for member in label_indicators(self.known).T.bool():
            weight = weights_of(self.known)[member]
            for score, level in zip(scores[member].T, self.target[member].T.bool(), strict=True):
                if count := float(weight[level].sum() * weight[~level].sum()):
                    wins += count * float(roc_auc_score(level, score, sample_weight=weight))
                    pairs += count
        return wins / pairs if pairs else 0.5
