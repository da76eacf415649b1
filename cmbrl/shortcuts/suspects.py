"""Find the latents whose association with the label differs between domains.

A *source* is one latent, or all those that come from one of the user's columns. Its *contribution*
is the held-out prediction less the prediction without it.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from scipy import special
from torch import Tensor

from cmbrl.inputs.dataset import Array
from cmbrl.shortcuts.attempts import Attempt
from cmbrl.shortcuts.slopes import TINY, Given, Slopes
from cmbrl.utils.rows import Rows

MARKER_SHARE = 1 / 3
"""A marker has more of its variance between domains, and less of its effect within them."""
MANY_DOMAINS = 8
"""With so many domains, a column that is constant within each may still be a real cause."""


@dataclass(frozen=True, eq=False)
class Suspect:
    """A source or a direction, with the tests of whether it is a shortcut."""

    kind: Literal["column", "direction", "marker"]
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
