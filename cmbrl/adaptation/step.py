"""A step of adaptation, and the rows that it is fitted on and applied to."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from cmbrl.inputs.dataset import Array
from cmbrl.utils.design import Design
from cmbrl.utils.outputs import expected, observed

ODDS = 10.0
"""For a step that is trusted, and against any other, before the labels speak."""
MIN_ROWS, MIN_LABELS = 50, 10
"""The independent rows that a step needs without labels, and the people that it needs with."""


@dataclass(frozen=True)
class Batch:
    """Rows of one domain, with the model's outputs after the steps so far."""

    z: Array
    """All the latents."""
    inputs: Array
    """What the model reads of them."""
    output: Array
    y: Array = field(default_factory=lambda: np.empty(0))
    """The labels of the first rows, which are listed person by person."""
    source: tuple[Tensor, Callable[[Tensor], "Batch"]] | None = None
    """The scaled cells and the model that made the batch of them, for a step that changes cells."""
    sampling: Design | None = None
    """None if each row is a person, and all weigh the same."""

    @cached_property
    def design(self) -> Design:
        return self.sampling or Design.of(len(self.z))

    @cached_property
    def label_counts(self) -> Array:
        """How much each label counts, by its weight and by how alike a person's errors are."""
        p = expected(self.output[: len(self.y)])
        errors, line = observed(self.y, p.shape[1]) - p, np.column_stack([np.ones(len(p)), p])
        return self.design[: len(p)].counts(errors - line @ np.linalg.lstsq(line, errors)[0])

    @property
    def labelled_people(self) -> int:
        return self.design[: len(self.y)].people

    def head(self, count: int) -> Self:
        source = self.source and (self.source[0][:count], self.source[1])
        z, inputs, output, y = (part[:count] for part in (self.z, self.inputs, self.output, self.y))
        return type(self)(z, inputs, output, y, source, self.design[:count])

    @property
    def labelled(self) -> Self:
        return self.head(len(self.y))

    def with_output(self, output: Array) -> Self:
        return replace(self, output=output)


class Proposal(NamedTuple):
    step: "Step"
    """Fitted."""
    doubt: str = ""
    """Why only labels can justify it, if that is so."""
    evidence: float | None = None
    """The nats that it gains on the labels, out of sample, if fitting it has given that."""
    held_out: Array | None = None
    """The outputs of the labelled rows, each as if its own label had not been seen, if it was."""


class Step(Protocol):
    name: ClassVar[str]

    @property
    def effect(self) -> str:
        """A sentence on what the step does. It quotes no cell, since the model stores it."""

    def fit(self, batch: Batch) -> Proposal | str:
        """Return a fitted copy, or say why these rows call for no change."""

    def __call__(self, batch: Batch) -> Batch:
        """Apply the fitted step. Each row is changed alone, whatever its batch."""


def too_few(batch: Batch, needs_labels: bool) -> str:
    """Say what a step lacks to learn from, if anything."""
    if needs_labels and not len(batch.y):
        return "It needs labels."
    if needs_labels:
        kind, given, counted, needed = "labels", len(batch.y), batch.labelled_people, MIN_LABELS
    else:
        counted = round(batch.design.counts(batch.output).sum())
        kind, given, needed = "rows", len(batch.z), MIN_ROWS
    if counted >= needed:
        return ""
    worth = f", whose groups or weights make them count as {counted}," * (counted < given)
    how = " without labels" * (not needs_labels)
    cure = " To adapt to these very people, give no groups." * (needs_labels and counted < given)
    return f"{given:,} {kind}{worth} are too few to learn from{how}. It takes {needed}.{cure}"
