"""What a model expects of new rows, and how much it relies on each column."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from cmbrl.audit.faults import CODE, EMPTY, MIN_CHANGE, MIN_ROWS, UNKNOWN
from cmbrl.audit.new_rows import NewRows
from cmbrl.audit.novelty import Novelty
from cmbrl.inputs.profile import ColumnProfile, Span
from cmbrl.inputs.reader import Field
from cmbrl.utils.design import Design
from cmbrl.utils.outputs import blanking_effects, expected
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

if TYPE_CHECKING:
    from cmbrl.model.trained import Model

NOVELTY_ROWS, NOVELTY_VALUES = 3_000, 2**23
RELIANCE_ROWS = 500
ALL_INPUTS = "all inputs"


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
        blocks = [Novelty.fit(name, own, rows) for name, own in parts.items()]
        order = torch.randperm(len(rows), generator=torch_generator(seed, "reliance"))
        variance, reliance = _reliance(model, rows.x[order[:RELIANCE_ROWS]], audited)
        empty_rows = _empty_rows(model, training)
        found = cls(columns, list(filter(None, blocks)), variance, reliance, empty_rows)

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
        now = float(x[:, column.columns[0]].mean())
        has_moved = Span(mean, mean, mean).excludes(now, len(x) ** -0.5, MIN_CHANGE)
        return (problem == CODE) == (known == CODE) and not has_moved


def _empty_rows(model: "Model", rows: Rows) -> float:
    """Allow for 10% more than twice the share in the worst domain, rounded, and half at most."""
    empty = torch.arange(len(rows))
    for column in model.needed_fields():
        blank = ~rows.x[empty[:, None], column.columns].any(1)
        if column.missing is not None:
            blank |= rows.x[empty, column.missing] > 0
        empty = empty[blank]
    if len(empty) in (0, len(rows)):
        return 0.0
    sizes = rows.u.bincount().clamp(min=1)
    worst = float((rows.u[empty].bincount(minlength=len(sizes)) / sizes).max())
    return min(round(2 * worst + 0.1, 1), 0.5)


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
