"""The one rule that decides whether a step is taken, in `adapt` and in its validation.

A step starts with the odds `PRIOR_ODDS` in its favour if it is trusted and its fit leaves no doubt,
and with the same odds against it otherwise. The labels multiply those odds by their likelihood
ratio out of sample. The step is taken if the odds are then above 1.
"""

from typing import NamedTuple

import numpy as np

from cmbrl.adaptation.recalibration import Recalibration
from cmbrl.adaptation.step import MIN_LABELS, PRIOR_ODDS, PredictedRows, Proposal, Step


class Outcome(NamedTuple):
    proposal: Proposal | None
    """None if the rows call for no change."""
    taken: bool
    reason: str
    refuted: bool = False
    """Whether the labels would have overruled the step even if it were trusted."""


def try_step(
    step: Step, rows: PredictedRows, trusted: bool, recalibration: Recalibration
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


def _evidence(proposal: Proposal, rows: PredictedRows, recalibration: Recalibration) -> float:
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
