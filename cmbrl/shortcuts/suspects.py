"""Find the columns whose link with the label differs between the domains."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from cmbrl.shortcuts.contributions import Contributions, columns_by_source
from cmbrl.shortcuts.slopes import Domains, Slopes

RAW_COLUMNS_AT_ONCE = 64
EXPLAINED_AWAY = 0.1
Role = Literal["cause", "effect", "unclear"]


@dataclass(frozen=True)
class Suspect:
    """One of the user's columns, by whichever view of it differs most between the domains."""

    columns: list[int]
    slopes: Slopes
    excess: float
    p_value: float
    """Corrected for the views, and not for the other columns."""

    def evidence(self, domains: Domains) -> str:
        """Say where the link is strongest and weakest, for the outcome that differs most."""
        outcome = self.slopes.disagreement()[:, 0].argmax()
        slopes, precisions = (part[:, outcome, 0] for part in vars(self.slopes).values())
        slopes = slopes * np.sign(self.slopes.common()[outcome, 0])
        sure = (slopes - np.average(slopes, weights=precisions)) * precisions**0.5
        most, least = (
            " and ".join(repr(domains.rows.domains[u]) for u in domains.pools[pool][:3])
            for pool in (sure.argmax(), sure.argmin())
        )
        ratio = slopes[sure.argmin()] / slopes[sure.argmax()]
        weaker = "reversed" if ratio < -0.1 else f"{max(ratio, 0):.0%} as strong"
        return f"Its link with the label is strongest in {most}, and in {least} it is {weaker}."


def joint_instability(suspects: list[Suspect]) -> float:
    """Pool the instabilities of some columns, so that the strong ones count most."""
    strength = sum(float(suspect.slopes.strength()[0]) for suspect in suspects)
    return sum(suspect.excess for suspect in suspects) / max(strength, 1)


def rank_suspects(
    contributions: Contributions, domains: Domains, available: set[int]
) -> list[Suspect]:
    """Test each source by its contribution and by its own values, and put the unsteadiest first.

    The contribution shows a shortcut of any form. The values show one that the model has not
    needed yet, and would turn to once the others were gone.
    """
    used = domains.on_label(contributions.values)
    parts = [domains.on_label(x[..., None]) for x in domains.rows.x.split(RAW_COLUMNS_AT_ONCE, 1)]
    raw = Slopes(
        *(
            np.concatenate(arrays, 2)
            for arrays in zip(*(vars(p).values() for p in parts), strict=True)
        )
    )
    suspects = []
    for columns in columns_by_source(domains.rows):
        if not available.intersection(columns):
            continue
        views = [raw[column] for column in columns]
        if columns in contributions.sources:
            views.append(used[contributions.sources.index(columns)])
        worst = max(views, key=lambda view: view.excess()[0])
        p_value = min(len(views) * float(worst.p_values()[0]), 1)
        suspects.append(Suspect(columns, worst, float(worst.excess()[0]), p_value))
    return sorted(suspects, key=lambda suspect: -suspect.excess)


def role_of(own: torch.Tensor, rest: torch.Tensor, domains: Domains) -> Role:
    """Tell a cause of the label from an effect, by the outputs of models of it and of the rest.

    Given the label, two of its causes vary against each other by a known amount, and an effect
    varies on its own. A cause stays valid in a new domain, however its spread differs.
    """
    parts = [domains.centred(domains.by_outcome(output.cpu()).double()) for output in (own, rest)]
    left = [domains.beyond_label(part) for part in parts]
    correlation = float(torch.cosine_similarity(*(part.flatten() for part in left), dim=0))
    odds = [
        float(a.square().sum() / (b.square().sum() + 1e-12)) - 1
        for a, b in zip(parts, left, strict=True)
    ]
    of_causes = min(max(odds[0] * odds[1], 0) ** 0.5, 1)
    chance = 2 / len(domains.rows.group.unique()) ** 0.5
    if correlation < -max(min(of_causes / 3, EXPLAINED_AWAY), chance):
        return "cause"
    clear = of_causes / 3 > chance and correlation < EXPLAINED_AWAY
    return "effect" if clear else "unclear"


def effect_differs(output: torch.Tensor, without: torch.Tensor, domains: Domains) -> float:
    """Test that y follows the suspects' part of a prediction, and the rest, alike everywhere.

    A cause whose spread varies is a suspect too, but passes this test. For numbers, a shortcut's
    own slope can be equal by coincidence, and then that of the rest differs.
    """
    own, rest = (domains.by_outcome(part) for part in (output - without, without))
    contrast = own / (own.std() + 1e-9) - rest / (rest.std() + 1e-9)
    slopes = domains.on_residual(torch.stack([own, rest, contrast], 1), output)
    return min(3 * float(slopes.p_values().min()), 1)
