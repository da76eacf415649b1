"""A step of adaptation, and the rows that it is fitted on and applied to."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from cmbrl.inputs.dataset import Array

ODDS = 10.0
"""For a step that is trusted, and against any other, before the labels speak."""
MIN_ROWS, MIN_LABELS = 50, 10
"""What a step needs to learn without labels, and with them."""


@dataclass(frozen=True)
class Batch:
    """Rows of one domain, with the model's outputs after the steps so far."""

    z: Array
    """All the latents."""
    inputs: Array
    """What the model reads of them."""
    output: Array
    y: Array = field(default_factory=lambda: np.empty(0))
    """The labels of the first rows."""
    source: tuple[Tensor, Callable[[Tensor], "Batch"]] | None = None
    """The scaled cells and the model that made the batch of them, for a step that changes cells."""

    def head(self, count: int) -> Self:
        source = self.source and (self.source[0][:count], self.source[1])
        z, inputs, output, y = (part[:count] for part in (self.z, self.inputs, self.output, self.y))
        return type(self)(z, inputs, output, y, source)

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
    if needs_labels and len(batch.y) < MIN_LABELS:
        return f"{len(batch.y)} labels are too few to learn from. It takes {MIN_LABELS}."
    if not needs_labels and len(batch.z) < MIN_ROWS:
        return f"{len(batch.z)} rows are too few to learn from without labels. It takes {MIN_ROWS}."
    return ""
