"""Learn a nuisance from the few rows in which it is known, to estimate it in all the others.

Everything is centred within each class first. Otherwise the probe would guess the nuisance from the
label, and weights that follow it would take out the label's own signal.
"""

from dataclasses import replace

import torch
from scipy import special
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from torch import Tensor

from cmbrl.utils.adjustment import (
    correlations,
    label_indicators,
    weights_of,
    within_label,
    z_scores,
)
from cmbrl.utils.linear import ridge
from cmbrl.utils.nuisance import Nuisance, Probe
from cmbrl.utils.outputs import normal_scores
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

MAX_KNOWN, MAX_ROWS, COMPONENTS = 6_000, 9_000, 256
"""The probe learns from so many known rows and rows in all, on so many principal components."""
PRIOR_ROWS = 50
"""The ridge penalty, as a number of rows."""
SELF_TRAINING_ROUNDS = 8


def estimate_nuisance(
    nuisance: Nuisance, training: Rows, others: list[Rows], seed: int, guess: Tensor | None = None
) -> Nuisance:
    """Add a probe's scores for the training rows and the others, if any of them lacks a value.

    `guess` holds the scores of phrases for it, by origin. They serve if the probe does no better.
    """
    if not any(nuisance.columns(rows.origin).isnan().any() for rows in (training, *others)):
        return nuisance
    is_known = ~nuisance.columns(training.origin)[:, 0].isnan()
    order = torch.randperm(len(training), generator=torch_generator(seed, "probe"))
    known, unknown = order[is_known[order]][:MAX_KNOWN], order[~is_known[order]][:MAX_KNOWN]
    learner = _ProbeLearner(nuisance, training.take(torch.cat([known, unknown])[:MAX_ROWS]))

    choices = (0, SELF_TRAINING_ROUNDS) if nuisance.has_indicators else (0,)
    held_out = {rounds: learner.held_out(rounds) for rounds in choices}
    rounds = max(choices, key=lambda own: learner.correlation(held_out[own]))
    probe = Probe(
        known=int(is_known.sum()),
        measure="an AUROC" if nuisance.has_indicators else "a correlation",
        quality=learner.quality(held_out[rounds]),
        with_half=learner.quality(learner.held_out(rounds, share=0.5)),
        is_useful=learner.p_value(held_out[rounds]) < 0.01,
    )
    scores = torch.zeros(len(nuisance.values), learner.target.shape[1])
    weights = learner.basis @ learner.fit(torch.arange(len(known)), rounds)
    for rows in (training, *others):
        scores[rows.origin] = rows.x @ weights
    if guess is not None:
        centred = within_label(guess[learner.known.origin], learner.known)
        guess = guess @ ridge(centred, learner.truth)
        guessed = guess[learner.known.origin]
        probe = replace(probe, of_phrases=(quality := learner.quality(guessed)))
        if quality >= probe.quality:
            is_useful = learner.p_value(guessed) < 0.01
            probe = replace(probe, quality=quality, with_half=quality, is_useful=is_useful)
            scores = guess
    own = scores[training.origin]
    scores = (scores - own.mean(0)) / own.std(0).clamp(min=1e-12) * probe.is_useful
    return replace(nuisance, scores=scores, probe=probe)


class _ProbeLearner:
    """Fits and scores probes on some rows, of which those with a known nuisance come first."""

    def __init__(self, nuisance: Nuisance, rows: Rows) -> None:
        self.rows, self.is_category = rows, nuisance.has_indicators
        self.weight = weights_of(rows).float()[:, None] * len(rows)
        self.classes = label_indicators(rows)
        target = nuisance.columns(rows.origin)
        self.target = target[~target[:, 0].isnan()]
        if nuisance.levels is None:
            self.target = normal_scores(self.target).float()
        self.known = rows.take(torch.arange(len(self.target)))
        self.truth = within_label(self.target, self.known)

        centred = within_label(rows.x, rows)
        pca = PCA(min(COMPONENTS, *centred.shape), random_state=0).fit(centred.numpy())
        self.basis = torch.tensor(pca.components_).T
        self.variances = torch.tensor(pca.explained_variance_).clamp(min=1e-9)
        self.x, self.centred = rows.x @ self.basis, centred @ self.basis

    def fit(self, known: Tensor, rounds: int) -> Tensor:
        """Fit a ridge regression on those rows, and refit it to its own guesses for all rows."""
        root = (self.weight[known] / self.weight[known].mean()).sqrt()
        x = root * within_label(self.x[known], self.rows.take(known))
        target = root * within_label(self.target[known], self.rows.take(known))
        typical = float(self.variances.mean())
        weights = ridge(x, target, PRIOR_ROWS * typical)
        for _ in range(rounds):
            guesses = self.weight * self._posterior(self.x @ weights, known)
            # Principal components are uncorrelated, so the regression is a division.
            covariances = self.centred.T @ guesses / len(guesses)
            weights = covariances / (self.variances + typical / 10)[:, None]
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
            log_prior = self.classes @ (self.classes.T @ p + 1).log()
            p = (log_prior + scores @ slopes - (means * slopes.T).sum(1) / 2).softmax(1)
            p = p.index_copy(0, known, truth)
        return p[:, 1:]

    def held_out(self, rounds: int, share: float = 1.0) -> Tensor:
        """Score the known rows in four folds of groups, learning from that share of the others."""
        fold = self.known.group.unique(return_inverse=True)[1] % 4
        scores = torch.zeros_like(self.target)
        for number in fold.unique():
            scored, others = (fold == number).nonzero()[:, 0], (fold != number).nonzero()[:, 0]
            own = self.centred @ self.fit(others[: max(round(share * len(others)), 1)], rounds)
            scores[scored] = own[scored] / own.std(0).clamp(min=1e-12)
        return scores

    def correlation(self, scores: Tensor) -> float:
        """Correlate the known rows' scores with the truth, given the label."""
        return float(correlations(within_label(scores, self.known), self.truth, self.known).mean())

    def p_value(self, scores: Tensor) -> float:
        z = z_scores(within_label(scores, self.known), self.truth, self.known)
        return float(special.ndtr(-float(z.sum()) / len(z) ** 0.5))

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
