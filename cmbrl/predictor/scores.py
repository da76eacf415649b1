"""Label scores: ridge regressions of the label on wide features, which join the latents.

A text's TF-IDF and sentence vector, a wide sparse matrix, and what a VAE's latents leave of their
inputs each get one score for a number or two classes, and otherwise one for each class. This is
stacking. A training row's score is cross-fitted, because the score of a row that the regression
has seen would be too good, and the predictor would learn to trust it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.wide import LinearMap, Matrix, WideFeatures, main_directions
from cmbrl.shortcuts.slopes import outcomes_of
from cmbrl.utils.folds import DomainFolds, Folds
from cmbrl.utils.rows import Rows, positions
from cmbrl.utils.runtime import CPU, derive_seed

FOLDS = 5
PENALTIES = [3.0**power for power in range(-5, 8)]
"""In units of a row's mean squared length."""
MAX_SCORES = 128
"""Of more classes than this, the commonest get a score each."""
NAMES = "names"
"""Marks the features that are a vision-language model's scores for the classes' names."""
Solver = Callable[[float, int | None], Array]
"""Gives a ridge regression's slopes for a penalty, without one fold or with all rows."""


@dataclass(frozen=True)
class LabelScores:
    """The fitted scores."""

    maps: list[LinearMap] = field(default_factory=list)
    """They compute the scores of new rows. The reader's come first."""
    values: Tensor | None = None
    """The scores of the labelled rows, by their origin."""

    def added_to(self, rows: Rows) -> Rows:
        """Append the scores to labelled rows, in place of any that they have."""
        if self.values is None:
            return rows
        start = rows.x.shape[1] - len(rows.hints.scores)
        x = torch.cat([rows.x[:, :start], self.values[rows.origin.cpu()].to(rows.x.device)], 1)
        columns = list(range(start, x.shape[1]))
        hints = replace(rows.hints, scores=columns)
        if hints.sources:  # Each score can be removed alone, and so counts as its own source.
            hints = replace(hints, sources=[*hints.sources[:start], *(-1 - i for i in columns)])
        return replace(rows, x=x, hints=hints)

    def of_reader(self) -> Self:
        """Leave out the residual scores, which belong to the latents and not to the inputs."""
        maps = [linear for linear in self.maps if linear.source is not None]
        if self.values is None or not maps:
            return type(self)()
        return type(self)(maps, self.values[:, : sum(len(linear.names) for linear in maps)])


class _Regression(NamedTuple):
    linear: LinearMap
    values: Array
    """For every row of the features."""
    predicts: bool
    """Whether it lowers the held-out error by more than one standard error."""


class LabelScorer:
    """Fits the label scores on any of the training rows, under any weights."""

    def __init__(
        self, features: Sequence[WideFeatures], origin: Tensor, training: Rows, seed: int
    ) -> None:
        """The features have a row for each `origin`, which are those of all labelled rows."""
        self.origin, self.seed = origin.cpu(), seed
        self.outcomes = sorted(outcomes_of(training, MAX_SCORES))
        self._regressions: dict[tuple[str, int | None, bytes], _Regression] = {}
        # A text's scores are columns of the reader even if they predict nothing.
        self.features = [
            wide
            for wide in features
            if wide.source is not None or self._regression(wide, training).predicts
        ]

        self.useful: list[int] = []
        """The columns of the scores that a predictor should read."""
        self.of_names: list[int] = []
        """Those of them that come from the classes' names."""
        start, keep = training.x.shape[1], list(training.hints.keep)
        for wide in self.features:
            regression = self._regression(wide, training)
            columns = range(start, start + len(regression.linear.names))
            start = columns.stop
            is_kept = any(training.x.shape[1] + i in training.hints.keep for i in wide.topics)
            if is_kept:
                keep.extend(columns)
            if is_kept or regression.predicts:
                self.useful.extend(columns)
            if wide.name == NAMES:
                self.of_names.extend(columns)
        self.rows = self.with_scores(replace(training, hints=replace(training.hints, keep=keep)))
        """The training rows, with their scores under their own weights."""

    def fit(self, rows: Rows) -> LabelScores:
        """Learn from these rows' labels, under their weights."""
        if not self.features:
            return LabelScores()
        found = [self._regression(wide, rows) for wide in self.features]
        columns = torch.from_numpy(np.hstack([own.values for own in found])).float()
        values = columns.new_zeros(int(self.origin.max()) + 1, columns.shape[1])
        values[self.origin] = columns
        return LabelScores([own.linear for own in found], values)

    def with_scores(self, rows: Rows) -> Rows:
        return self.fit(rows).added_to(rows)

    def in_folds(self, rows: Rows, folds: DomainFolds) -> tuple[Rows, DomainFolds]:
        """Give each fold's model its own scores and topics, which owe nothing to its left-out rows.

        The result has the rows, as the model that leaves each out sees them, and after those a copy
        of each fold's training rows.
        """
        if not self.features:
            return rows, folds
        x, copies = rows.x.clone(), []
        for training, held_out in zip(folds.training, folds.held_out, strict=True):
            seen = rows.take(training)
            own = self._with_topics_of(seen, self.fit(seen).added_to(rows))
            x[held_out] = own.x[held_out]
            copies.append(own.take(training))
        return reduce(Rows.joined, copies, rows.with_x(x)), folds.on_copies()

    def _with_topics_of(self, seen: Rows, rows: Rows) -> Rows:
        """Keep of each topic only what lies along the main directions of the `seen` rows.

        Topics need no label to learn that a domain's own word for praise goes with "good".
        """
        x, width = rows.x.clone(), rows.x.shape[1] - len(rows.hints.scores)
        for wide in self.features:
            if wide.topic_weights is None or not rows.hints.removable:
                continue
            basis = main_directions(wide.matrix[self._find(seen)], len(wide.topics), self.seed)
            unseen_part = wide.topic_weights - basis @ (basis.T @ wide.topic_weights)
            change = torch.from_numpy(wide.matrix[self._find(rows)] @ unseen_part)
            x[:, [width + i for i in wide.topics]] -= change.to(x)
        return rows.with_x(x)

    def _find(self, rows: Rows) -> Array:
        return positions(self.origin, rows.origin).numpy()

    def _regression(self, wide: WideFeatures, rows: Rows) -> _Regression:
        """Fit one matrix's scores. Several remedies share their weights, so the result is kept."""
        rows = rows.to(CPU)
        weight = np.ones(len(rows)) if rows.weight is None else rows.weight.double().numpy()
        key = wide.name, wide.source, rows.origin.numpy().tobytes() + weight.tobytes()
        if key not in self._regressions:
            y = rows.y.numpy()[:, None]
            y = (y if rows.classes is None else y == self.outcomes).astype(float)
            folds = Folds(rows, FOLDS, derive_seed(self.seed, "scores")).fold.numpy()
            self._regressions[key] = _fit(wide, self._find(rows), y, weight / weight.mean(), folds)
        return self._regressions[key]


def _fit(wide: WideFeatures, rows: Array, y: Array, weight: Array, fold: Array) -> _Regression:
    """Regress y on those rows of the features, beyond what the latents hold of them.

    By the Frisch-Waugh-Lovell theorem, the latents are taken out of both y and the features. Each
    fold does that for itself. Otherwise the residuals of its training rows would give away those of
    the held-out ones, since all of them together are orthogonal to every latent.
    """
    x, root = wide.matrix[rows], np.sqrt(weight)[:, None]
    encoded = x[:, : wide.encoded] if wide.encoded else np.empty((len(rows), 0))
    known = np.hstack([np.ones((len(rows), 1)), encoded])

    def on_known(values: Matrix, left_out: int | None) -> Array:
        weighted = (weight * (fold != left_out)) * known.T
        return np.linalg.pinv(weighted @ known) @ (weighted @ values)

    explained = {number: on_known(x, number) for number in (None, *np.unique(fold))}
    if isinstance(x, np.ndarray):
        solve = _dense_ridge(root * (x - known @ explained[None]), root * y, root * known, fold)
    else:
        solve = _sparse_ridge(x, y, weight, fold)
    residuals = np.empty(y.shape)
    for number in np.unique(fold):
        residuals[fold == number] = (y - known @ on_known(y, number))[fold == number]

    @cache
    def held_out(penalty: float) -> Array:
        scores = np.empty(y.shape)
        for number in np.unique(fold):
            slopes, own = solve(penalty, number), fold == number
            scores[own] = x[own] @ slopes - known[own] @ (explained[number] @ slopes)
        return scores

    def error(penalty: float) -> float:
        return float(weight @ np.square(residuals - held_out(penalty)).sum(1))

    best = PENALTIES.index(1)
    for step in (1, -1):  # The error has one minimum, so the search walks downhill.
        while 0 <= best + step < len(PENALTIES):
            if error(PENALTIES[best + step]) >= error(PENALTIES[best]):
                break
            best += step
    scores = held_out(PENALTIES[best])

    scale = 1 / max(np.sqrt(weight @ np.square(scores).mean(1) / len(rows)), 1e-12)
    slopes = scale * solve(PENALTIES[best], None)
    offsets = explained[None] @ slopes
    slopes[: wide.encoded] -= offsets[1:]
    values = wide.matrix @ slopes.astype(x.dtype) - offsets[0]
    values[rows] = scale * scores
    if wide.basis is not None:
        slopes = wide.basis @ slopes
    intercept = -offsets[0].astype(np.float32)
    linear = LinearMap(wide.name, wide.source, slopes.astype(np.float32), intercept)
    gains = weight * (np.square(residuals) - np.square(residuals - scores)).sum(1)
    return _Regression(linear, values, bool(gains.mean() > gains.std() / len(gains) ** 0.5))


def _dense_ridge(x: Array, y: Array, known: Array, fold: Array) -> Solver:
    """Share the Gram matrices between the folds and the penalties, which scikit-learn cannot.

    The columns `known` are fitted too, with hardly a penalty, and their slopes are not returned.
    """
    features, target = torch.from_numpy(np.hstack([x, known])).float(), torch.from_numpy(y).float()
    grams, products = {}, {}
    for number in np.unique(fold):
        own, label = features[fold == number], target[fold == number]
        grams[number], products[number] = (own.T @ own).double(), (own.T @ label).double()
    gram, product = (torch.stack([*own.values()]).sum(0) for own in (grams, products))
    unit, count = max(float(np.square(x).sum()) / len(y), 1e-12), x.shape[1]

    def solve(penalty: float, left_out: int | None) -> Array:
        penalties = 1e-5 * gram.diagonal() + 1e-12
        penalties[:count] += penalty * unit
        factor = torch.linalg.cholesky(gram - grams.get(left_out, 0) + penalties.diag())
        return torch.cholesky_solve(product - products.get(left_out, 0), factor).numpy()[:count]

    return solve


def _sparse_ridge(x: Matrix, y: Array, weight: Array, fold: Array) -> Solver:
    from sklearn.linear_model import Ridge

    unit = max(float(weight @ (x * x).sum(axis=1)) / len(y), 1e-12)

    def solve(penalty: float, left_out: int | None) -> Array:
        seen, shape = fold != left_out, (y.shape[1], x.shape[1])
        if not (seen.any() and x.shape[1]):
            return np.zeros(shape).T
        model = Ridge(penalty * unit, tol=1e-3).fit(x[seen], y[seen], weight[seen])
        return model.coef_.reshape(shape).T

    return solve
