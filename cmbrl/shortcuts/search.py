"""The search for shortcuts as a whole: what to take out, and the evidence for it."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from cmbrl.params.schema import PredictorParams
from cmbrl.shortcuts.attempts import Attempt, Fitter
from cmbrl.shortcuts.check import Check
from cmbrl.shortcuts.correction import correct_by_offset
from cmbrl.shortcuts.expert import ShiftExpert
from cmbrl.shortcuts.findings import Finding, format_cost
from cmbrl.shortcuts.removal import remove_shortcuts

NO_OFFSET = (
    "Something shifts between the domains that no column can be removed for. Correcting it needs "
    "an offset, which the learner {} cannot take. The built-in learners can."
)


@dataclass(frozen=True)
class Search:
    plain: Attempt
    result: Attempt
    """The same as `plain` if nothing is taken out."""
    p_value: float | None = None
    """Of the plain fit: the smaller of its check's and its most suspect column's."""
    after: Check | None = None
    """The check of a fit with something taken out, whether or not that was kept."""
    findings: list[Finding] = field(default_factory=list)
    axes: Tensor | None = None
    """(all latents, axes): the directions that shift, where latents mean nothing alone."""
    expert: ShiftExpert | None = None
    needs_offset: bool = False
    """Whether a correction could not be tried, because the learner takes no offset."""


def search_shortcuts(fitter: Fitter, params: PredictorParams) -> Search:
    plain = fitter.attempt([])
    if (check := plain.outcome.check) is None:
        return Search(plain, plain)
    if fitter.rows.hints.removable:
        removal = remove_shortcuts(plain, fitter, params)
        tried = removal.refused if removal.result is plain else removal.result
        p_value, after = min(check.p_value, removal.p_value), tried.outcome.check if tried else None
        return Search(plain, removal.result, p_value, after, removal.findings)
    found = Search(plain, plain, check.p_value)
    return found if check.p_value >= params.check_level else _with_offset(found, fitter, params)


def _with_offset(found: Search, fitter: Fitter, params: PredictorParams) -> Search:
    """Try the correction by an offset, and keep it if it is a cure."""
    plain, correction = found.plain, correct_by_offset(found.plain, fitter, params)
    if not correction.axes.shape[1]:
        return found
    tried, found = correction.attempt, replace(found, axes=correction.axes)

    def finding(outcome: str, reads: list[int], cost: float | None = None) -> list[Finding]:
        evidence = "The label moves the latents along it by more in some domains than in others."
        text = f"{evidence} {outcome}"
        return [Finding("direction", reads, found.p_value, cost is not None, text, cost)]

    if tried is None:
        kept = finding("It was kept, since the learner takes no offset.", plain.reads)
        return replace(found, findings=kept, needs_offset=True)
    found = replace(found, after=tried.outcome.check)
    if not correction.cures:
        outcome = "It was kept, since ignoring it was not shown to make the domains agree."
        return replace(found, findings=finding(outcome, plain.reads))
    cost = tried.outcome.error / max(plain.outcome.error, 1e-12) - 1
    outcome = f"With it ignored, the domains agree, and {format_cost(cost)}."
    findings = finding(outcome, tried.reads, cost)
    return replace(found, result=tried, expert=correction.expert, findings=findings)
