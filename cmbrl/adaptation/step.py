"""What all steps of adaptation share: their rows, the rule that takes them, and recalibration.

A step starts with the odds `PRIOR_ODDS` in its favour, or against it if there is a doubt about it.
The labels multiply those odds by their likelihood ratio, and the step is taken if the odds are then
above 1. Both likelihoods allow for recalibration, so no step gets credit for what that would mend.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np
from scipy import special

from cmbrl.inputs.dataset import Array
from cmbrl.utils.calibration import Line, fit_line
from cmbrl.utils.groups import Design
from cmbrl.utils.linear import residuals
from cmbrl.utils.outputs import expected, observed

MIN_ROWS, MIN_LABELS = 50, 10
"""A step needs that many independent rows or, if it learns from labels, that many people's."""
PRIOR_ODDS = 10.0
SIGNIFICANCE = 0.01
"""The level of the steps' tests without labels."""
LINE_PRIOR = {(0.04, 0.02): 0.6, (0.4, 0.2): 0.3, (1.2, 0.2): 0.075, (4, 0.6): 0.02, (12, 6): 0.005}
"""A mixture of Gaussians: the standard deviations of the changes of intercept and slope, and the
weight of each component. The first stands for no change."""


@dataclass(frozen=True)
class PredictedRows:
    """Rows of one domain, with the model's outputs after the steps so far."""

    z: Array
    """All the latents."""
    inputs: Array
    """What the predictor reads of them."""
    output: Array
    y: Array
    """The labels of the first rows."""
    design: Design

    @cached_property
    def labelled(self) -> Self:
        return self.head(len(self.y))

    @cached_property
    def label_counts(self) -> Array:
        """How much each label counts, by its weight and by how alike a person's errors are."""
        p = expected(self.labelled.output)
        given = np.column_stack([np.ones(len(p)), p])
        return self.labelled.design.counts(residuals(observed(self.y, p.shape[1]), given))

    def head(self, count: int) -> Self:
        z, inputs, output, y = (part[:count] for part in (self.z, self.inputs, self.output, self.y))
        return type(self)(z, inputs, output, y, self.design[:count])

    def too_few_rows(self) -> str:
        """Say so if the rows are too few to learn from without labels."""
        effective = round(self.design.counts(self.output).sum())
        return _too_few(len(self.z), "rows", effective, MIN_ROWS)

    def too_few_labels(self) -> str:
        """Say so if the labels are too few to learn from."""
        people = self.labelled.design.people
        reason = _too_few(len(self.y), "labels", people, MIN_LABELS)
        if reason and people < len(self.y):
            reason += " To adapt to these very people, give no groups."
        return reason if people else "It needs labels."


def _too_few(count: int, noun: str, effective: int, needed: int) -> str:
    if effective >= needed:
        return ""
    if effective < count:
        noun += f", whose groups or weights make them count as {effective},"
    return f"{count:,} {noun} are too few to learn from. It takes {needed}."


class Step(Protocol):
    name: ClassVar[str]
    effect: ClassVar[str]

    def fit(self, rows: PredictedRows) -> "Proposal | str":
        """Propose a fitted copy, or say why these rows call for no change."""

    def __call__(self, rows: PredictedRows) -> PredictedRows:
        """Apply the fitted step. A row's result does not depend on the other rows."""


class Proposal(NamedTuple):
    """A fitted step, and what speaks for and against it."""

    step: Step
    rows: PredictedRows
    """With the step applied. If it could overfit the labels, their outputs are cross-validated."""
    evidence: float
    """The log-likelihood ratio of the labels."""
    doubt: str = ""
    """Why only labels can justify it, if that is so."""


def is_taken(evidence: float, doubt: str) -> bool:
    return bool(evidence > np.log(PRIOR_ODDS if doubt else 1 / PRIOR_ODDS))


def log_likelihood_ratio(after: PredictedRows, before: PredictedRows) -> float:
    """Compare two outputs by the labels' marginal likelihood. It is 0 if the labels are too few."""
    if before.too_few_labels():
        return 0.0
    counts = min(before.label_counts, after.label_counts, key=np.sum)
    with_step, without = (special.logsumexp(_fit_lines(own, counts)[1]) for own in (after, before))
    return float(with_step - without)


@dataclass(frozen=True)
class Recalibration:
    """The step that gives the outputs a new intercept and slope, shrunk toward no change."""

    name: ClassVar[str] = "recalibration"
    effect: ClassVar[str] = "The predictions get a new intercept and slope."
    line: Line | None = None

    def fit(self, rows: PredictedRows) -> Proposal | str:
        """Average the lines of the prior's components by their posterior probabilities."""
        if reason := rows.too_few_labels():
            return reason
        lines, log_joint = _fit_lines(rows, rows.label_counts)
        posterior = special.softmax(log_joint)
        intercept = posterior @ np.stack([line.intercept for line in lines])
        step = replace(self, line=Line(intercept, posterior @ [line.slope for line in lines]))
        prior_log_odds = -special.logit(next(iter(LINE_PRIOR.values())))
        log_bayes_factor = special.logsumexp(log_joint[1:]) - log_joint[0] - prior_log_odds
        return Proposal(step, step(rows), log_bayes_factor)

    def __call__(self, rows: PredictedRows) -> PredictedRows:
        assert self.line is not None
        return replace(rows, output=self.line(rows.output))


def _fit_lines(rows: PredictedRows, counts: Array) -> tuple[list[Line], Array]:
    """Give each component of the prior its line, and its joint log-probability with the labels."""
    output = rows.labelled.output
    fits = [fit_line(output, rows.y, np.array(sd), weight=counts) for sd in LINE_PRIOR]
    log_joint = np.log(list(LINE_PRIOR.values())) + [fit.log_evidence for fit in fits]
    return [fit.line for fit in fits], log_joint
