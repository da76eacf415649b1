"""What a model expects of new rows, and how much it relies on each column."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from cmbrl.audit.faults import (
    CODE,
    EMPTY,
    LARGE_SHARE,
    MIN_CHANGE,
    MIN_ROWS,
    UNKNOWN,
    UNLIKE,
    Fault,
)
from cmbrl.audit.new_rows import NewRows
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.profile import MIN_DOMAIN_ROWS, QUANTILES, ColumnProfile, Share, outside
from cmbrl.inputs.reader import Field
from cmbrl.utils.groups import Design
from cmbrl.utils.outputs import blanking_effects, expected
from cmbrl.utils.privacy import MIN_PEOPLE, count_people, pooled_quantiles
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

if TYPE_CHECKING:
    from cmbrl.model.trained import Model

ALL_INPUTS = "all inputs"
NOVELTY_ROWS, NOVELTY_VALUES, RELIANCE_ROWS = 3_000, 2**23, 500
COMPONENTS, FOLDS, EXAMPLES = 24, 4, 8
TAIL = 0.005
"""A row is unusual if it lies nearer or further than all but this share at each end."""
MIN_SHIFT = 0.5
"""The least squared distance of the rows' mean that is extreme."""


@dataclass(frozen=True)
class Novelty:
    """A probabilistic PCA of some inputs, with the distances that left-out domains had in it."""

    name: str
    columns: list[int] | None
    """Of the scaled values. None stands for all."""
    centre: Array
    components: Array
    """(columns, components), of length 1."""
    variances: Array
    """Along each component, and last the sum of what they leave."""
    quantiles: Array
    """Of the distances of rows whose domain was left out: 0.5%, 5, 25, 50, 75, 95 and 99.5."""
    worst_share: float = 0.0
    worst_shift: float = 0.0
    """The most that a training domain showed when it was left out."""

    @classmethod
    def fit(cls, name: str, columns: list[int] | None, rows: Rows) -> "Novelty":
        """Measure each training domain against the others. One domain is split at random."""
        from sklearn.utils.extmath import randomized_svd

        x, u, person = rows.x.numpy(), rows.u.numpy(), rows.group.numpy()

        def pca(part: Array) -> Novelty:
            part = part if columns is None else part[:, columns]
            centred = part - part.mean(0)
            most = min(len(part), count_people(person)) // MIN_PEOPLE
            count = max(min(COMPONENTS, part.shape[1] - 1, most), 1)
            _, singular, axes = randomized_svd(centred, count, n_iter=2, random_state=0)
            total = np.square(centred).sum() + 1e-6
            variances = np.append(singular**2, max(total - singular @ singular, 0)) + 1e-3 * total
            return cls(name, columns, part.mean(0), axes.T, variances / len(part), np.empty(0))

        fold = np.unique(u, return_inverse=True)[1] % FOLDS if np.ptp(u) else np.arange(len(x)) % 2
        distances, shifts = np.empty(len(x)), [0.0]
        for held in (fold == number for number in np.unique(fold)):
            others = pca(x[~held])
            distances[held] = others.distances(x[held])
            shifts += [others.shift(x[held & (u == domain)]) for domain in np.unique(u[held])]
        whole = pca(x)
        quantiles = pooled_quantiles(distances, person, [TAIL, *QUANTILES[1:-1], 1 - TAIL])
        # The whole model has seen every domain, so an ordinary row lies nearer than those did.
        quantiles[0] = min(quantiles[0], *pooled_quantiles(whole.distances(x), person, [TAIL]))
        unusual, sizes = outside(distances, quantiles[0], quantiles[-1]), np.bincount(u)
        shares = (np.bincount(u, unusual) / sizes.clip(1))[sizes >= MIN_DOMAIN_ROWS]
        worst = shares.max(initial=0) if count_people(person[unusual]) >= MIN_PEOPLE else 0.0
        return replace(whole, quantiles=quantiles, worst_share=worst, worst_shift=max(shifts))

    def distances(self, x: Array) -> Array:
        """Compute each row's distance from training, which is about 1 for a training row."""
        centred = (x if self.columns is None else x[:, self.columns]) - self.centre
        along = np.square(centred @ self.components)
        left = (np.square(centred).sum(1) - along.sum(1)).clip(0)
        return np.sqrt(((along / self.variances[:-1]).mean(1) + left / self.variances[-1]) / 2)

    def shift(self, x: Array, design_effect: float = 1.0) -> float:
        """Compute the squared distance of the rows' mean, less what chance could add."""
        chance = 4 * np.square(self.distances(x)).mean() * design_effect / len(x)
        return float(self.distances(x.mean(0, keepdims=True))[0] ** 2 - chance)

    def compare(self, x: Array, design_effect: float) -> Fault:
        """Describe new rows. They are extreme if many are unusual, or their mean has moved."""
        distances = self.distances(x)
        low, usual, high = self.quantiles[[0, 3, -1]]
        unusual = outside(distances, low, high)
        in_training = Share(2 * TAIL, self.worst_share).at_least(2 * TAIL)
        many = in_training.is_exceeded(unusual, LARGE_SHARE, design_effect)
        extreme = many or self.shift(x, design_effect) > 3 * self.worst_shift + MIN_SHIFT
        evidence = (
            f"The typical row lies {np.median(distances) / max(usual, 1e-6):.1f} times as far from "
            f"training as one of a left-out training domain did. {unusual.mean():.0%} of the rows "
            f"are unusual, against at most {self.worst_share:.0%} in such a domain."
        )
        oddness = np.maximum(distances / max(high, 1e-6), low / distances.clip(1e-6))
        examples = np.argsort(-oddness, kind="stable")[:EXAMPLES].tolist()
        return Fault(UNLIKE, unusual.mean(), extreme, evidence, examples=examples)


@dataclass(frozen=True)
class Expectations:
    """The summaries of training that the audit compares new rows with."""

    columns: list[ColumnProfile]
    blocks: list[Novelty]
    """For each column of text, and for all the values together if they mean nothing alone."""
    variance: float
    """Of the predicted number or probabilities in training."""
    reliance: dict[str, float]
    """The mean squared change of the prediction when a column is emptied, over that variance."""
    empty_rows: float = 0.0
    """The share of rows without a value that is to be expected, since training had such rows."""
    confirmed: dict[str, tuple[str, float]] = field(default_factory=dict)
    """The columns whose finding a new domain's labels showed to be real, with their mean there."""
    group_size: float = 1.0
    """The number of rows in the typical training row's group."""
    correlations: dict[str, float] = field(default_factory=dict)
    """Between the rows of a group, for each column and for all inputs, if training had groups."""

    @classmethod
    def of(cls, model: "Model", training: Rows, columns: list[ColumnProfile]) -> Self:
        seed, fields = model.params.seed, model.preprocessing.reader.fields
        count = min(NOVELTY_ROWS, max(NOVELTY_VALUES // training.x.shape[1], MIN_ROWS))
        rows = training.sample(count, torch_generator(seed, "expectations"))
        texts = [column for column in fields if column.kind == "text"]
        audited = [profile.field for profile in columns] + texts
        parts: dict[str, list[int] | None] = {column.name: column.columns for column in texts}
        if not (model.representation.keeps_columns and audited):
            parts[ALL_INPUTS] = None
        enough_people = count_people(rows.group.numpy()) >= MIN_PEOPLE
        blocks = [Novelty.fit(name, own, rows) for name, own in parts.items() if enough_people]
        order = torch.randperm(len(rows), generator=torch_generator(seed, "reliance"))
        variance, reliance = _reliance(model, rows.x[order[:RELIANCE_ROWS]], audited)
        empty_rows = 0.5 if _has_empty_rows(model, training.x) else 0.0
        found = cls(columns, blocks, variance, reliance, empty_rows)

        design, values = Design.of(len(training), training.group.numpy()), training.x.numpy()
        if design.people == len(training):
            return found
        correlations = {ALL_INPUTS: round(design.correlation(values), 2)}
        for column in audited:
            correlations[column.name] = round(design.correlation(values[:, column.columns]), 2)
        size = round(len(training) / design.effective_size(), 1)
        return replace(found, group_size=size, correlations=correlations)

    def design_effect(self, name: str, new: NewRows) -> float:
        """Say how many of the new rows tell as much about a column as one independent row.

        If their groups are not known, they are taken to be as large as in training.
        """
        rows = len(new.rows)
        size = self.group_size if new.person is None else rows / new.design.effective_size()
        return 1 + (min(size, rows) - 1) * self.correlations.get(name, 1.0)

    def confirming(self, column: Field, problem: str, x: Tensor) -> Self:
        """Record that labels showed a finding in these scaled rows to be a real difference."""
        mean = round(float(x[:, column.columns[0]].mean()), 1)
        return replace(self, confirmed=self.confirmed | {column.name: (problem, mean)})

    def is_confirmed(self, column: Field, problem: str, x: Tensor) -> bool:
        """Whether scaled rows are like those in which labels showed the finding to be real."""
        if column.name not in self.confirmed or problem in (EMPTY, UNKNOWN):
            return False
        known, mean = self.confirmed[column.name]
        moved = abs(float(x[:, column.columns[0]].mean()) - mean)
        return (problem == CODE) == (known == CODE) and moved <= MIN_CHANGE + 4 / len(x) ** 0.5


def _has_empty_rows(model: "Model", x: Tensor) -> bool:
    """Whether some of these scaled rows, but not all, have no value that the model uses."""
    empty = torch.arange(len(x))
    for column in model.needed_fields():
        blank = ~x[empty[:, None], column.columns].any(1)
        if column.missing is not None:
            blank |= x[empty, column.missing] > 0
        empty = empty[blank]
    return 0 < len(empty) < len(x)


def _reliance(model: "Model", x: Tensor, fields: list[Field]) -> tuple[float, dict[str, float]]:
    """Give the variance of the predictions, and the share by which each column moves them."""
    from sklearn.linear_model import Ridge

    def predict(rows: Tensor) -> Tensor:
        return expected(model.outputs(rows, model.params.device))

    if not fields:
        return 1.0, {}
    predictions = predict(x)
    if model.representation.keeps_columns:
        fields = model.needed_fields()
        few = x[: max(10 * RELIANCE_ROWS // max(len(fields), 1), MIN_ROWS)]
        moved = list(blanking_effects(predict, few, [own.columns for own in fields]))
    else:  # Encoding the rows once for each column would be slow, so a linear model stands in.
        linear = Ridge(0.1 * x.shape[1]).fit(x, predictions)
        slopes = torch.tensor(linear.coef_).reshape(-1, x.shape[1]).T.to(x)
        centred = x - x.mean(0)
        moved = [centred[:, own.columns] @ slopes[own.columns] for own in fields]
    variance = max(float(predictions.var(0, correction=0).sum()), 1e-12)
    shares = (round(float(own.square().sum(1).mean()) / variance, 6) for own in moved)
    return variance, {own.name: share for own, share in zip(fields, shares, strict=True)}
