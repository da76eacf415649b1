"""What the search for shortcuts found, as the model stores it and in words."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from cmbrl.shortcuts.attempts import Attempt
from cmbrl.shortcuts.suspects import Suspect, reason_to_keep

Kind = Literal["column", "direction", "marker", "nuisance"]
LISTED = 10
_MARKER = "It tells the domain, and shows no clear effect within one."
_DIRECTION = "The label moves the latents along it by more in some domains than in others."


@dataclass(frozen=True)
class Finding:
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
    before, after = (_percent_explained(own, plain) for own in (plain, result))
    return (
        f"a quick model explains {after}% of the label's variance in the training domains, "
        f"against {before}% before"
    )


def _percent_explained(attempt: Attempt, plain: Attempt) -> int:
    return max(round(100 * (1 - attempt.error / max(plain.constant_error, 1e-12))), 0)


def removed_findings(
    suspects: list[Suspect], tested: int, plain: Attempt, result: Attempt
) -> list[Finding]:
    """Name what a remedy took out: a direction, and each suspect that it left out."""
    remedy, cost = result.remedy, cost_of(result, plain)
    parts: list[tuple[Kind, list[int], Suspect, str]] = []
    if remedy.projection or remedy.axes:
        across = remedy.projection.columns if remedy.projection else result.reads
        parts.append(("direction", across, suspects[0], _DIRECTION))
    for suspect in suspects:
        if dropped := [latent for latent in suspect.latents if latent in remedy.dropped]:
            parts.append((suspect.kind, dropped, suspect, _evidence(suspect, plain)))
    which = "it" if len(parts) == 1 else f"it and {len(parts) - 1} more"
    outcome = f" Without {which}, the rest is steady, and {describe_cost(result, plain)}."
    outcome += " The rows were reweighted, so that no other latent stands in." * remedy.reweights
    return [
        Finding(kind, latents, min(suspect.p_value * tested, 1), True, evidence + outcome, cost)
        for kind, latents, suspect, evidence in parts
    ]


def kept_findings(suspects: list[Suspect], tested: int, plain: Attempt) -> list[Finding]:
    def finding(suspect: Suspect) -> Finding:
        reason = reason_to_keep(suspect, plain.rows)
        reason = reason or "since it was not shown to stand out from a steady rest"
        evidence = f"{_evidence(suspect, plain)} It was kept, {reason}."
        p_value = min(suspect.p_value * tested, 1)
        return Finding(suspect.kind, suspect.latents, p_value, False, evidence)

    return [finding(s) for s in suspects if set(plain.reads) & set(s.latents)][:LISTED]


def _evidence(suspect: Suspect, plain: Attempt) -> str:
    """Say where the link is strongest and weakest, for the outcome that differs most."""
    if (found := suspect.slopes) is None:
        return _MARKER
    outcome = found.disagreement()[:, 0].argmax()
    slopes, precisions = found.slopes[:, outcome, 0], found.precisions[:, outcome, 0]
    slopes = slopes * np.sign(found.common()[outcome, 0])
    sure = (slopes - np.average(slopes, weights=precisions)) * precisions**0.5
    most, least = (
        " and ".join(repr(plain.rows.domains[u]) for u in plain.domains.pools[pool][:3])
        for pool in (sure.argmax(), sure.argmin())
    )
    ratio = slopes[sure.argmin()] / slopes[sure.argmax()]
    weaker = "reversed" if ratio < -0.1 else f"{max(ratio, 0):.0%} as strong"
    return f"Its link with the label is strongest in {most}, and in {least} it is {weaker}."
