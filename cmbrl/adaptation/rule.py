"""Run the steps in order, under one rule. The rehearsal and real use both come through here.

A step is taken if it more likely helps than not. It starts with odds of `ODDS` to 1 in its favour
if it is trusted and the rows leave no doubt, and as much against otherwise. The labels then
multiply those odds by how much better the step predicts them, out of sample.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from cmbrl.adaptation.calibration import Recalibration
from cmbrl.adaptation.step import MIN_LABELS, ODDS, Batch, Proposal, Step


class Outcome(NamedTuple):
    proposal: Proposal | None
    taken: bool
    reason: str
    before: Batch
    after: Batch
    refuted: bool = False
    """Whether the labels would have overruled it even if it were trusted."""


def run_steps(steps: Iterable[tuple[Step, bool]], batch: Batch) -> Iterator[Outcome]:
    """Fit and judge each step, given with whether it is trusted, on what the earlier ones left."""
    steps = list(steps)
    judge = next((step for step, _ in steps if isinstance(step, Recalibration)), Recalibration())
    for step, trusted in steps:
        proposal, before = step.fit(batch), batch
        if isinstance(proposal, str):
            yield Outcome(None, False, proposal, batch, batch)
            continue
        doubt = proposal.doubt or "It did not reliably help in the rehearsal." * (not trusted)
        evidence = _evidence(proposal, batch, judge)
        taken = bool(evidence > np.log(ODDS) * (1 if doubt else -1))
        if taken:
            batch = proposal.step(batch)
            reason = proposal.step.effect + " The labels support that." * bool(doubt)
        elif batch.labelled_people >= MIN_LABELS:
            reason = f"The {len(batch.y):,} labels do not call for a change."
        else:
            reason = doubt
        yield Outcome(proposal, taken, reason, before, batch, evidence < -np.log(ODDS))


def _evidence(proposal: Proposal, batch: Batch, judge: Recalibration) -> float:
    """Compute the nats that a step gains on the labels.

    Unless it has scored itself, it gets no credit for what recalibration will mend anyway.
    """
    if proposal.evidence is not None:
        return proposal.evidence
    if batch.labelled_people < MIN_LABELS:
        return 0.0
    before, held_out = batch.labelled, proposal.held_out
    after = proposal.step(before) if held_out is None else before.with_output(held_out)
    counts = min(before.label_counts, after.label_counts, key=np.sum)
    return judge.log_likelihood(after, counts) - judge.log_likelihood(before, counts)
