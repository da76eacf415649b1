"""Find the latents whose association with the label differs between domains, and describe them.

A *source* is one latent, or all those that come from one of the user's columns. Its *contribution*
is the held-out prediction less the prediction without it.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from scipy import special
from torch import Tensor

from cmbrl.inputs.dataset import Array
from cmbrl.shortcuts.remedy import Attempt
from cmbrl.shortcuts.slopes import TINY, Given, Slopes
from cmbrl.utils.rows import Rows

Kind = Literal["column", "direction", "marker", "nuisance"]
MARKER_SHARE = 1 / 3
"""A marker has more of its variance between domains, and less of its effect within them."""
MANY_DOMAINS = 8
"""With so many domains, a column that is constant within each may still be a real cause."""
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


@dataclass(frozen=True, eq=False)
class Suspect:
    """A source or a direction, with the tests of whether it is a shortcut."""

    kind: Kind
    latents: list[int]
    p_value: float
    """That its slope on the label is the same in all domains. It is not corrected for others."""
    heterogeneity: float
    """How much those slopes differ, as Cochran's Q less its degrees of freedom."""
    strength: float
    """The chi-squared statistic of their average."""
    slopes: Slopes | None = None
    """A marker has none."""
    marginal_z: float = 0.0
    """Its `residual_interaction_z` given the prediction. It is 0 if the model does not use it."""
    joint_z: float = 0.0
    """The same given all the other contributions."""
    own_heterogeneity: float = 0.0
    """That of its raw values, which owe nothing to the model or to the other latents."""

    @classmethod
    def of_slopes(cls, latents: list[int], views: list[Slopes]) -> Self:
        """Test a source by the one of its views, such as a category's levels, that differs most."""
        worst = max(views, key=lambda view: view.heterogeneity().item())
        p_value = min(len(views) * worst.p_values().item(), 1)
        heterogeneity, strength = worst.heterogeneity().item(), worst.strength().item()
        return cls("column", latents, p_value, heterogeneity, strength, worst)


def rank_suspects(attempt: Attempt, available: set[int]) -> list[Suspect]:
    """Test each source by its contribution and by its raw values. The most heterogeneous is first.

    The contribution shows a shortcut of any form. The raw values show one that the model has not
    needed yet, and would turn to once the others were gone.
    """
    used, contributions = attempt.contributions
    of_values = attempt.domains.on_label(attempt.rows.x[..., None])
    of_contributions = attempt.domains.on_label(contributions)
    marginal_z = residual_interaction_z(contributions, attempt, "prediction")
    joint_z = residual_interaction_z(contributions, attempt, "other columns")
    markers, suspects = _markers(attempt), []
    for latents in attempt.rows.by_source():
        if not available.intersection(latents):
            continue
        views = [of_values[latent] for latent in latents]
        suspect = Suspect.of_slopes(latents, views)
        own = suspect.heterogeneity
        if latents in used:
            i = used.index(latents)
            suspect = Suspect.of_slopes(latents, [*views, of_contributions[i]])
            suspect = replace(suspect, marginal_z=marginal_z[i], joint_z=joint_z[i])
        suspects.append(markers.get(latents[0], replace(suspect, own_heterogeneity=own)))
    return sorted(suspects, key=lambda suspect: -suspect.heterogeneity)


def direction_suspect(position: Tensor, attempt: Attempt) -> Suspect:
    """Test the rows' positions along some axes, as (rows, axes), by the most heterogeneous axis."""
    values = position.cpu()[..., None]
    slopes = attempt.domains.on_label(values)
    axis = int(slopes.heterogeneity().argmax())
    z = residual_interaction_z(values[:, [axis]], attempt, "prediction").item()
    return replace(Suspect.of_slopes([], [slopes[axis]]), kind="direction", marginal_z=z)


def residual_interaction_z(values: Tensor, attempt: Attempt, given: Given) -> Array:
    """Test that each column's coefficient is larger where it correlates more with the label.

    That is so for an effect of the label whose strength varies. A cause whose spread varies also
    correlates unevenly, but its coefficient is the same in every domain. It is a test for trend
    in the slopes of the model's residuals, and the result is in standard errors.
    """
    on_label = attempt.domains.on_label(values).slopes
    residual = attempt.domains.on_residual(values, attempt.fit.out_of_fold, given)
    trend = on_label - Slopes(on_label, residual.precisions).common()
    information = (residual.precisions * trend**2).sum((0, 1)).clip(min=TINY)
    return (residual.precisions * trend * residual.slopes).sum((0, 1)) / information**0.5


def reason_to_keep(suspect: Suspect, rows: Rows) -> str:
    """Say why a suspect must not be removed, if there is a reason."""
    if set(rows.hints.keep) & set(suspect.latents):
        return "as asked"
    if suspect.kind == "marker" and len(rows.domains) >= MANY_DOMAINS:
        return "since it may describe a real difference between so many domains"
    return ""


def _markers(attempt: Attempt) -> dict[int, Suspect]:
    """Find the sources that predict the label only by telling the domain, by their first latent.

    No two domains differ in a marker's slope. It is the slope between domains that differs from
    the one within them, and that difference takes the place of both tests.
    """
    sources, values = attempt.contributions
    if not sources:
        return {}
    within = attempt.domains.centred(values.flatten(1).double()).view(values.shape)
    share_between = (1 - within.var(0).sum(1) / values.var(0).sum(1)).numpy()
    residual = attempt.domains.on_residual(values, attempt.fit.out_of_fold)
    error = residual.precisions.sum((0, 1)).clip(min=TINY) ** -0.5
    # The model gives each contribution the slope 1. This is the slope that it has within domains.
    slope = 1 + (residual.slopes * residual.precisions).sum((0, 1)) * error**2
    markers = {}
    for i in np.flatnonzero((share_between > MARKER_SHARE) & (slope - error < MARKER_SHARE)):
        z = max(float((1 - slope[i]) / error[i]), 0.0)
        p_value = float(special.ndtr(-z))
        markers[sources[i][0]] = Suspect("marker", sources[i], p_value, z**2, 0.0, marginal_z=z)
    return markers


def cost_of(result: Attempt, plain: Attempt) -> tuple[float | None, str]:
    """Give the share by which the error rose, and both errors in words.

    The share is None if there was hardly an error to compare with.
    """
    constant = max(plain.constant_error, TINY)
    after, before = (max(round(100 * (1 - own.error / constant)), 0) for own in (result, plain))
    words = (
        f"a quick model explains {after}% of the label's variance in the training domains, "
        f"against {before}% before"
    )
    return result.error / plain.error - 1 if before < 100 else None, words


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
    cost, words = cost_of(result, plain)
    outcome = f"Without {which}, the rest is steady, and {words}."
    if remedy.reweights:
        outcome += " The rows were reweighted, so that no other latent stands in."
    findings = [_finding(suspect, tested, plain, outcome) for suspect in removed]
    return [replace(own, removed=True, cost=cost) for own in findings]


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
