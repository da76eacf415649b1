"""A card for each latent that matters: what it stands for, its effects, and its verdict."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cmbrl.report.figures import BLUE, GREY, ORANGE, png, single_plot
from cmbrl.report.meaning import Meaning, Meanings
from cmbrl.report.templates import data_url
from cmbrl.shortcuts.pools import MIN_ROWS
from cmbrl.storage.records import Json
from cmbrl.utils.rows import Rows

SHOWN, PLOTTED, DOMAINS = 8, 16, 6


@dataclass(frozen=True)
class Card:
    latent: Json
    """Its entry in metrics.json."""
    meaning: Meaning
    effects: dict[str, float]
    verdict: str
    kind: str
    """`removed`, `suspect` or `used`."""


def effects_by_domain(z: Tensor, rows: Rows) -> dict[str, float]:
    """Correlate a latent with the label, in the largest domains.

    Each of several classes stands for the latent's mean in it, over all domains.
    """
    label, found = rows.y.float(), {}
    if (rows.classes or 0) > 2:
        label = (rows.y.bincount(z) / rows.y.bincount().clamp(min=1))[rows.y].float()
    for u in sorted(rows.u.bincount().argsort(descending=True, stable=True)[:DOMAINS].tolist()):
        pair = torch.stack([z, label])[:, rows.u == u]
        if pair.shape[1] >= MIN_ROWS and pair.std(1).all():
            found[rows.domains[u]] = float(pair.corrcoef()[0, 1])
    return found


def cards(meanings: Meanings, metrics: Json) -> list[Card]:
    """Describe the removed latents, and the most important ones that are no user's column."""
    learnt = [own for own in metrics["latents"] if meanings.is_learnt(own["latent"])]
    removed = [own for own in learnt if own["removed"]][:SHOWN]
    used = [own for own in learnt if own["used"]][:SHOWN]
    return [_card(own, meanings) for own in removed + used]


def _card(own: Json, meanings: Meanings) -> Card:
    findings = meanings.model.predictor.findings
    kinds = {f.kind for f in findings if f.kind != "direction" and own["latent"] in f.latents}
    kind, verdict = "used", "Used: it is in the blanket"
    if own["removed"]:
        kind, verdict = (
            "removed",
            "Struck out" if "nuisance" in kinds else "Removed: it is unsteady",
        )
    elif kinds:
        kind, verdict = "suspect", "Used, although it is unsteady"
    elif not own["in_blanket"]:
        verdict = "Used, although it is outside the blanket"
    effects = effects_by_domain(meanings.z[:, own["latent"]], meanings.rows)
    return Card(own, meanings.of_latent(own["latent"]), effects, verdict, kind)


def effects_plot(meanings: Meanings, metrics: Json) -> str | None:
    """Plot the effects of a VAE's latents, with a dot for each domain."""
    if meanings.model.representation.vae is None or not metrics["latents"]:
        return None
    shown = sorted(metrics["latents"], key=lambda own: not own["removed"])[:PLOTTED]
    figure, axes = single_plot((6.4, 2.4), "", "correlation with the label")
    axes.axhline(0, color=GREY, linewidth=0.8)
    for place, own in enumerate(shown):
        values = list(effects_by_domain(meanings.z[:, own["latent"]], meanings.rows).values())
        colour = ORANGE if own["removed"] else BLUE if own["used"] else GREY
        axes.plot(np.full(len(values), place), values, "o-", color=colour, markersize=4)
    axes.set_xticks(range(len(shown)), [own["name"] for own in shown], fontsize=7)
    return data_url(png(figure))
