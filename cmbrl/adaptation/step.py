"""A step of adaptation, the rows that it works on, and the rule that decides whether it is taken.

A step starts with the odds `PRIOR_ODDS` in its favour if it is trusted and its fit leaves no doubt,
and with the same odds against it otherwise. The labels multiply those odds by their likelihood
ratio out of sample. The step is taken if the odds are then above 1.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from cmbrl.inputs.dataset import Array
from cmbrl.utils.design import Design
from cmbrl.utils.linear import residuals
from cmbrl.utils.outputs import expected, observed

if TYPE_CHECKING:
    from cmbrl.adaptation.recalibration import Recalibration

MIN_ROWS = 50
"""The independent rows that a step needs without labels."""
MIN_LABELS = 10
"""The people whose labels a step needs."""
PRIOR_ODDS = 10.0
SIGNIFICANCE = 0.01
"""The level of the steps' tests without labels."""


@dataclass(frozen=True)
class PredictedRows:
    """Rows of one domain, with the model's outputs after the steps so far."""

    z: Array
    """All the latents."""
    inputs: Array
    """What the predictor reads of them."""
    output: Array
    y: Array = field(default_factory=lambda: np.empty(0))
    """The labels of the first rows."""
    source: tuple[Tensor, Callable[[Tensor], "PredictedRows"]] | None = None
    """The scaled cells and the function that predicts from them, for a step that changes cells."""
    sampling: Design | None = None
    """None if each row is a person, and all weigh the same."""

    @cached_property
    def design(self) -> Design:
        return self.sampling or Design.of(len(self.z))

    @cached_property
    def label_counts(self) -> Array:
        """How much each label counts, by its weight and by how alike a person's errors are."""
        p = expected(self.output[: len(self.y)])
        given = np.column_stack([np.ones(len(p)), p])
        return self.design[: len(p)].counts(residuals(observed(self.y, p.shape[1]), given))

    @property
    def labelled_people(self) -> int:
        return self.design[: len(self.y)].people

    @property
    def labelled(self) -> Self:
        return self.head(len(self.y))

    def head(self, count: int) -> Self:
        source = None if self.source is None else (self.source[0][:count], self.source[1])
        z, inputs, output, y = (part[:count] for part in (self.z, self.inputs, self.output, self.y))
        return type(self)(z, inputs, output, y, source, self.design[:count])

    def with_output(self, output: Array) -> Self:
        return replace(self, output=output)


class Proposal(NamedTuple):
    """A fitted step, and what its fit has shown about it."""

    step: "Step"
    doubt: str = ""
    """Why only labels can justify it, if that is so."""
    evidence: float | None = None
    """The log-likelihood that it gains on the labels out of sample, if it learnt from them."""
    held_out: Array | None = None
    """The cross-validated outputs of the labelled rows, if it could overfit them."""


class Step(Protocol):
    name: ClassVar[str]

    @property
    def effect(self) -> str:
        """A sentence on what the step does. It quotes no cell, since the model stores it."""

    def fit(self, rows: PredictedRows) -> Proposal | str:
        """Return a fitted copy, or say why these rows call for no change."""

    def __call__(self, rows: PredictedRows) -> PredictedRows:
        """Apply the fitted step. A row's result does not depend on the other rows."""


class Outcome(NamedTuple):
    proposal: Proposal | None
    """None if the rows call for no change."""
    taken: bool
    reason: str
    refuted: bool = False
    """Whether the labels would have overruled the step even if it were trusted."""


def try_step(
    step: Step, rows: PredictedRows, trusted: bool, recalibration: "Recalibration"
) -> Outcome:
    """Fit a step and decide on it. It gets no credit for what `recalibration` would mend anyway."""
    proposal = step.fit(rows)
    if isinstance(proposal, str):
        return Outcome(None, False, proposal)
    doubt = proposal.doubt
    if not (doubt or trusted):
        doubt = "It did not reliably help on the training domains."
    evidence, log_odds = _evidence(proposal, rows, recalibration), np.log(PRIOR_ODDS)
    if doubt and evidence > log_odds:
        return Outcome(proposal, True, f"{proposal.step.effect} The labels support that.")
    if not doubt and evidence > -log_odds:
        return Outcome(proposal, True, proposal.step.effect)
    if rows.labelled_people < MIN_LABELS:
        return Outcome(proposal, False, doubt)
    reason = f"The {len(rows.y):,} labels do not call for a change."
    return Outcome(proposal, False, reason, refuted=bool(evidence < -log_odds))


def _evidence(proposal: Proposal, rows: PredictedRows, recalibration: "Recalibration") -> float:
    """Compute the log-likelihood ratio of the labels, with the step against without it."""
    if proposal.evidence is not None:
        return proposal.evidence
    if rows.labelled_people < MIN_LABELS:
        return 0.0
    before = rows.labelled
    if proposal.held_out is None:
        after = proposal.step(before)
    else:
        after = before.with_output(proposal.held_out)
    counts = min(before.label_counts, after.label_counts, key=np.sum)
    log_likelihood = recalibration.log_likelihood
    return log_likelihood(after, counts) - log_likelihood(before, counts)


def too_few_rows(rows: PredictedRows) -> str:
    """Say so if the rows are too few to learn from without labels."""
    effective = round(rows.design.counts(rows.output).sum())
    if effective >= MIN_ROWS:
        return ""
    given = _counted(len(rows.z), "rows", effective)
    return f"{given} are too few to learn from without labels. It takes {MIN_ROWS}."


def too_few_labels(rows: PredictedRows) -> str:
    """Say so if the labels are too few to learn from."""
    if not len(rows.y):
        return "It needs labels."
    if rows.labelled_people >= MIN_LABELS:
        return ""
    given = _counted(len(rows.y), "labels", rows.labelled_people)
    reason = f"{given} are too few to learn from. It takes {MIN_LABELS}."
    if rows.labelled_people < len(rows.y):
        reason += " To adapt to these very people, give no groups."
    return reason


def _counted(count: int, noun: str, effective: int) -> str:
    if effective < count:
        return f"{count:,} {noun}, whose groups or weights make them count as {effective},"
    return f"{count:,} {noun}"
