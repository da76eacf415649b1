"""Find the latents whose link with the label is not the same everywhere."""

from dataclasses import dataclass
from itertools import compress
from typing import Literal

import numpy as np
from scipy import special
from torch import Tensor

from cmbrl.inputs.dataset import Array
from cmbrl.shortcuts.attempts import Attempt
from cmbrl.shortcuts.slopes import Beside, Slopes
from cmbrl.utils.rows import Rows

MARKER_SHARE = 1 / 3
"""A marker has more of its variance between the domains, and less of its effect within them."""
MANY_DOMAINS = 8
"""So many domains are themselves evidence for a column that describes a domain."""


@dataclass(frozen=True, eq=False)
class Suspect:
    """A latent, or all those of one of the user's columns."""

    kind: Literal["column", "marker"]
    latents: list[int]
    p_value: float
    """That its link is the same everywhere. It is not corrected for the other latents."""
    excess: float
    """The part of its link that differs, as a chi-squared less its degrees of freedom."""
    strength: float
    """The part that is common, on the same scale."""
    harm: float
    """See `harm`. Zero if the model does not use it yet."""
    slopes: Slopes | None = None
    """On the label. A marker has none."""
    own_excess: float = 0.0
    """The excess of its own values, which owe nothing to the model or the other latents."""


def instability(suspects: list[Suspect]) -> float:
    """Give the share of these latents' link with the label that differs between domains."""
    excess = sum(suspect.excess for suspect in suspects)
    return excess / max(excess + sum(suspect.strength for suspect in suspects), 1)


def reason_to_keep(suspect: Suspect, rows: Rows) -> str:
    """Say why a suspect must not be removed, if so."""
    if {*rows.hints.keep} & {*suspect.latents}:
        return "as asked"
    if suspect.kind == "marker" and len(rows.domains) >= MANY_DOMAINS:
        return "since it may describe a real difference between so many domains"
    return ""


def rank_suspects(attempt: Attempt, available: set[int]) -> list[Suspect]:
    """Test each source by its contribution and by its own values, and put the unsteadiest first.

    The contribution shows a shortcut of any form. The values show one that the model has not
    needed yet, and would turn to once the others were gone.
    """
    domains, (sources, values) = attempt.domains, attempt.contributions
    raw, used = domains.each_on_label(attempt.rows.x), domains.on_label(values)
    harms, markers, suspects = harm(values, attempt), _markers(attempt), []
    for latents in attempt.rows.by_source():
        if not available.intersection(latents):
            continue
        views, own = [raw[latent] for latent in latents], 0.0
        if latents in sources:
            views.append(used[i := sources.index(latents)])
            own = float(harms[i])
        worst = max(views, key=lambda view: view.excess()[0])
        p_value = min(len(views) * float(worst.p_values()[0]), 1)
        figures = p_value, float(worst.excess()[0]), float(worst.strength()[0]), own
        alone = max(float(view.excess()[0]) for view in views[: len(latents)])
        suspect = Suspect("column", latents, *figures, worst, alone)
        suspects.append(markers.get(latents[0], suspect))
    return sorted(suspects, key=lambda suspect: -suspect.excess)


def suspect_at(position: Tensor, attempt: Attempt) -> Suspect:
    """Test the rows' positions along some axes, which are no latents, by the unsteadiest."""
    slopes = attempt.domains.each_on_label(position.cpu())
    worst = slopes[int(slopes.excess().argmax())]
    figures = (float(own[0]) for own in (worst.p_values(), worst.excess(), worst.strength()))
    return Suspect("column", [], next(figures), next(figures), next(figures), 0.0, worst)


def harm(parts: Tensor, attempt: Attempt, beside: Beside = "prediction") -> Array:
    """Test that a part of the prediction deserves more weight where it follows the label more.

    An effect of the label does. A cause whose spread varies follows the label unevenly too, but
    deserves the same weight everywhere. The result is in standard errors, for each part.
    """
    link = attempt.domains.on_label(parts)
    weight = attempt.domains.on_residual(parts, attempt.fit.out_of_fold, beside)
    relative, precisions = link.slopes * np.sign(link.common()), weight.precisions
    relative = relative - Slopes(relative, precisions).common()
    information = (precisions * relative**2).sum((0, 1)).clip(min=1e-12)
    return (precisions * relative * weight.slopes).sum((0, 1)) / information**0.5


def with_own_harm(
    suspects: list[Suspect], attempt: Attempt, level: float, contrast: float
) -> list[Suspect]:
    """Keep the suspects whose own coefficient differs, in a regression on all the contributions.

    In y = c(u) a + b + noise, b tells less of y wherever c is large, and so looks unsteady. But
    its coefficient is 1 in every domain.
    """
    sources, values = attempt.contributions
    harms = harm(values, attempt, "other columns") if sources else np.zeros(0)
    # The test takes one Newton step, so a large difference leaves a trace in the other columns.
    is_shown = (special.ndtr(-harms) < level) & (contrast * harms**2 > harms.max(initial=0) ** 2)
    shown = list(compress(sources, is_shown))
    return [suspect for suspect in suspects if suspect.latents in shown]


def _markers(attempt: Attempt) -> dict[int, Suspect]:
    """Find what predicts the label only by telling the domain, by the first of its latents.

    No two domains differ in a marker's slope. It is the slope between domains that differs from
    the one within them.
    """
    domains, (sources, values) = attempt.domains, attempt.contributions
    within = domains.centred(values.flatten(1).double()).view(values.shape).var(0).sum(1)
    between = (1 - within / values.var(0).sum(1)).numpy()
    beyond = domains.on_residual(values, attempt.fit.out_of_fold)
    precision = beyond.precisions.sum((0, 1)).clip(min=1e-12)
    # The model gives a contribution the slope 1, and this is what it deserves within domains.
    effect = 1 + (beyond.slopes * beyond.precisions).sum((0, 1)) / precision
    shortfall = (1 - effect).clip(min=0) * precision**0.5
    marks = (between > MARKER_SHARE) & (effect - precision**-0.5 < MARKER_SHARE)
    return {
        latents[0]: Suspect("marker", latents, float(special.ndtr(-z)), z**2, 0.0, z)
        for latents, z, is_marker in zip(sources, shortfall.tolist(), marks, strict=True)
        if is_marker
    }
