"""What the search for shortcuts found, as the model stores it and in words."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from cmbrl.shortcuts.attempts import Attempt
from cmbrl.shortcuts.suspects import Suspect, reason_to_keep

Kind = Literal["column", "direction", "marker", "nuisance"]
MAX_LISTED = 10


@dataclass(frozen=True)
class Finding:
    """A shortcut that was removed, or a suspect that was kept."""

    kind: Kind
    latents: list[int]
    """Those of one of the user's columns, or those that a direction runs across."""
    p_value: float | None
    removed: bool
    evidence: str
    cost: float | None = None
    """The share by which the removal raised the held-out error in the training domains.

    None if there was hardly an error before."""
    name: str | None = None
    """That of a nuisance, which is no latent."""

    @property
    def is_spread(self) -> bool:
        """Whether it lies along the predictor's axes, and not in its own latents alone."""
        return self.kind in ("direction", "nuisance")


def cost_of(result: Attempt, plain: Attempt) -> float | None:
    """Give the share by which the error rose. None if there was hardly an error to compare with."""
    return result.error / plain.error - 1 if _percent_explained(plain, plain) < 100 else None


def describe_cost(result: Attempt, plain: Attempt) -> str:
    return (
        f"a quick model explains {_percent_explained(result, plain)}% of the label's variance in "
        f"the training domains, against {_percent_explained(plain, plain)}% before"
    )


def _percent_explained(attempt: Attempt, plain: Attempt) -> int:
    return max(round(100 * (1 - attempt.error / max(plain.constant_error, 1e-12))), 0)


def removed_findings(
    suspects: list[Suspect], tested: int, plain: Attempt, result: Attempt
) -> list[Finding]:
    """Name what a remedy took out: a direction, and each suspect that it left out.

    The p-values are corrected for the number of sources that were `tested`.
    """
    remedy, removed = result.remedy, []
    if remedy.projection or remedy.axes:
        across = remedy.projection.columns if remedy.projection else result.reads
        removed.append(replace(suspects[0], kind="direction", latents=across))
    for suspect in suspects:
        if dropped := [latent for latent in suspect.latents if latent in remedy.dropped]:
            removed.append(replace(suspect, latents=dropped))
    which = "it" if len(removed) == 1 else f"it and {len(removed) - 1} more"
    outcome = f"Without {which}, the rest is steady, and {describe_cost(result, plain)}."
    if remedy.reweights:
        outcome += " The rows were reweighted, so that no other latent stands in."
    findings = [_finding(suspect, tested, plain, outcome) for suspect in removed]
    return [replace(own, removed=True, cost=cost_of(result, plain)) for own in findings]


def kept_findings(suspects: list[Suspect], tested: int, plain: Attempt) -> list[Finding]:
    """Describe the first suspects that the model reads, and say why each was kept."""
    findings = []
    for suspect in suspects:
        if set(plain.reads) & set(suspect.latents):
            reason = reason_to_keep(suspect, plain.rows)
            reason = reason or "since it was not shown to stand out from a steady rest"
            findings.append(_finding(suspect, tested, plain, f"It was kept, {reason}."))
    return findings[:MAX_LISTED]


def _finding(suspect: Suspect, tested: int, plain: Attempt, outcome: str) -> Finding:
    p_value = min(suspect.p_value * tested, 1)
    evidence = f"{_evidence(suspect, plain)} {outcome}"
    return Finding(suspect.kind, suspect.latents, p_value, False, evidence)


def _evidence(suspect: Suspect, plain: Attempt) -> str:
    """Say what differs. For a column, name the domains in which its slope is most extreme."""
    if suspect.kind == "direction":
        return "The label moves the latents along it by more in some domains than in others."
    if suspect.slopes is None:
        return "It tells the domain, and shows no clear effect within one."

    def domains_of(pool: int) -> str:
        return " and ".join(repr(plain.rows.domains[u]) for u in plain.domains.pools[pool][:3])

    outcome = suspect.slopes.cochran_q()[:, 0].argmax()
    common = suspect.slopes.common()[outcome, 0]
    slopes = suspect.slopes.slopes[:, outcome, 0]
    z = np.sign(common) * (slopes - common) * suspect.slopes.precisions[:, outcome, 0] ** 0.5
    strongest, weakest = int(z.argmax()), int(z.argmin())
    ratio = slopes[weakest] / slopes[strongest]
    weaker = "reversed" if ratio < -0.1 else f"{max(ratio, 0):.0%} as strong"
    return (
        f"Its link with the label is strongest in {domains_of(strongest)}, and in "
        f"{domains_of(weakest)} it is {weaker}."
    )
