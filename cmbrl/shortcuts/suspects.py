"""Find the columns whose link with the label differs between the domains."""

from dataclasses import dataclass

import numpy as np
import torch

from cmbrl.shortcuts.contributions import Contributions
from cmbrl.shortcuts.slopes import Domains, Slopes

RAW_COLUMNS_AT_ONCE = 64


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
    for columns in domains.rows.by_source():
        if not available.intersection(columns):
            continue
        views = [raw[column] for column in columns]
        if columns in contributions.sources:
            views.append(used[contributions.sources.index(columns)])
        worst = max(views, key=lambda view: view.excess()[0])
        p_value = min(len(views) * float(worst.p_values()[0]), 1)
        suspects.append(Suspect(columns, worst, float(worst.excess()[0]), p_value))
    return sorted(suspects, key=lambda suspect: -suspect.excess)


def harm(output: torch.Tensor, without: torch.Tensor, domains: Domains) -> float:
    """Test that the suspects deserve more weight wherever they follow the label more closely.

    An effect of the label does. A cause whose spread varies is a suspect too, but deserves the
    same weight everywhere. The result is in standard errors.
    """
    own = domains.by_outcome(output - without)[:, None]
    weight = domains.on_residual(own, output, beside_output=True)
    link, precisions = domains.on_label(own), weight.precisions
    relative = link.slopes / np.where(link.common() == 0, 1, link.common())
    relative -= Slopes(relative, precisions).common()
    information = max((precisions * relative**2).sum(), 1e-12)
    return float((precisions * relative * weight.slopes).sum() / information**0.5)


def effect_differs(output: torch.Tensor, without: torch.Tensor, domains: Domains) -> float:
    """Test that y follows the suspects' part of a prediction, and the rest, alike everywhere.

    For numbers, a shortcut's own slope can be equal by coincidence, and then the rest's differs.
    """
    parts = torch.stack([domains.by_outcome(part) for part in (output - without, without)], 1)
    tests = domains.on_residual(parts, output), domains.on_residual(parts[:, :1], output, True)
    return min(3 * min(float(test.p_values().min()) for test in tests), 1)
