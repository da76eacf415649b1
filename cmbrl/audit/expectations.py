"""What a model expects of new rows, and how much it relies on each column."""

from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import torch
from torch import Tensor

from cmbrl.audit.batch import Predicts, TargetBatch
from cmbrl.audit.faults import CODE, EMPTY, UNKNOWN
from cmbrl.audit.novelty import Novelty
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.profile import ColumnProfile
from cmbrl.inputs.reader import Field
from cmbrl.latent.representation import Representation
from cmbrl.params.schema import Params
from cmbrl.utils.design import Design
from cmbrl.utils.outputs import blanked, expected
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator

NOVELTY_ROWS, NOVELTY_VALUES = 3_000, 2**23
RELIANCE_ROWS, MIN_ROWS = 500, 50
ALL_INPUTS = "all inputs"


class Trained(Predicts, Protocol):
    @property
    def params(self) -> Params: ...

    @property
    def representation(self) -> Representation: ...


@dataclass(frozen=True)
class Expectations:
    columns: list[ColumnProfile]
    blocks: list[Novelty]
    """For each column of text, and for all the values if they mean nothing alone."""
    variance: float
    """Of the predicted number or probabilities in training."""
    reliance: dict[str, float]
    """By how much the prediction moves when a column is emptied, as a share of that variance."""
    empty_rows: float = 0.0
    """The share of rows without a value that is to be expected, since training had such rows."""
    confirmed: dict[str, tuple[str, float]] = field(default_factory=dict)
    """The columns whose finding a new domain's labels showed to be real, with their mean there."""
    group_size: float = 1.0
    """The number of rows in the typical training row's group."""
    correlations: dict[str, float] = field(default_factory=dict)
    """Between the rows of a group, for each column and for all inputs, if training had groups."""

    @classmethod
    def of(cls, model: Trained, training: Rows, columns: list[ColumnProfile]) -> Self:
        seed, fields = model.params.seed, model.preprocessing.reader.fields
        count = min(NOVELTY_ROWS, max(NOVELTY_VALUES // training.x.shape[1], MIN_ROWS))
        rows = training.sample(count, torch_generator(seed, "expectations"))
        texts = [column for column in fields if column.kind == "text"]
        parts: dict[str, list[int] | None] = {column.name: column.columns for column in texts}
        if model.representation.vae is not None or not (columns or texts):
            parts[ALL_INPUTS] = None
        blocks = [block for name, own in parts.items() if (block := Novelty.fit(name, own, rows))]
        order = torch.randperm(len(rows), generator=torch_generator(seed, "reliance"))
        x = rows.x[order[:RELIANCE_ROWS]]
        variance, reliance = _reliance(model, x, [column.field for column in columns] + texts)
        found = cls(columns, blocks, variance, reliance, _empty_rows(model, training))
        design, values = Design.of(len(training), training.group.numpy()), training.x.numpy()
        if design.people == len(training):
            return found
        correlations = {ALL_INPUTS: round(design.correlation(values), 2)}
        for column in [profile.field for profile in columns] + texts:
            correlations[column.name] = round(design.correlation(values[:, column.columns]), 2)
        size = round(len(training) / design.effective_size(), 1)
        return replace(found, group_size=size, correlations=correlations)

    def design_effect(self, name: str, new: TargetBatch) -> float:
        """Say how many of the new rows tell as much about a column as one independent row.

        If their groups are not known, they are taken to be as large as in training.
        """
        rows = len(new.rows)
        size = self.group_size if new.person is None else rows / new.design.effective_size()
        return 1 + (min(size, rows) - 1) * self.correlations.get(name, 1.0)

    def confirming(self, column: Field, problem: str, x: Tensor) -> Self:
        mean = round(float(x[:, column.columns[0]].mean()), 1)
        return replace(self, confirmed=self.confirmed | {column.name: (problem, mean)})

    def is_confirmed(self, column: Field, problem: str, x: Array) -> bool:
        """Whether scaled rows are like those in which labels showed the finding to be real."""
        known, mean = self.confirmed.get(column.name, (None, 0.0))
        if known is None or (problem == CODE) != (known == CODE) or problem in (EMPTY, UNKNOWN):
            return False
        values = x[:, column.columns[0]]
        return bool(abs(values.mean() - mean) < 0.2 + 4 / len(values) ** 0.5)


def _empty_rows(model: Trained, rows: Rows) -> float:
    """Allow for 10% more than twice the share in the worst domain, rounded, and half at most."""
    empty = torch.arange(len(rows))
    for column in model.needed_fields():
        blank = ~rows.x[empty[:, None], column.columns].any(1)
        if column.missing is not None:
            blank |= rows.x[empty, column.missing] > 0
        if not len(empty := empty[blank]):
            break
    if len(empty) in (0, len(rows)):
        return 0.0
    sizes = rows.u.bincount().clamp(min=1)
    worst = float((rows.u[empty].bincount(minlength=len(sizes)) / sizes).max())
    return min(round(2 * worst + 0.1, 1), 0.5)


def _reliance(model: Trained, x: Tensor, fields: list[Field]) -> tuple[float, dict[str, float]]:
    """Empty each column in turn. Behind a VAE, a linear stand-in for the model saves the time."""
    if not fields:
        return 1.0, {}
    if model.representation.vae is not None:
        whole, x = expected(model.outputs(x, model.params.device)), x - x.mean(0)
        gram = x @ x.T + 0.1 * x.shape[1] * torch.eye(len(x))
        slopes = x.T @ torch.linalg.solve(gram, whole - whole.mean(0))
        moved = {f.name: x[:, f.columns] @ slopes[f.columns] for f in fields}
    else:
        used = model.needed_fields()
        few = x[: max(10 * RELIANCE_ROWS // max(len(used), 1), MIN_ROWS)]
        changed = torch.cat([x, *(blanked(few, column.columns) for column in used)])
        found = expected(model.outputs(changed, model.params.device))
        whole, *others = found.split([len(x)] + [len(few)] * len(used))
        moved = {f.name: part - whole[: len(few)] for f, part in zip(used, others, strict=True)}
    variance = max(float(whole.var(0, correction=0).sum()), 1e-12)
    shares = {name: float(part.square().sum(1).mean()) / variance for name, part in moved.items()}
    return variance, {name: round(share, 6) for name, share in shares.items()}
