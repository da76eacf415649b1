"""Show what a latent, a direction or a text's score stands for, by the inputs at its two ends."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cmbrl.inputs.prepare import Prepared
from cmbrl.inputs.reader import excerpt
from cmbrl.model.trained import Model
from cmbrl.report import figures
from cmbrl.report.figures import BLUE, GREY, ORANGE, Picture, pixel_pictures
from cmbrl.shortcuts.slopes import MIN_ROWS
from cmbrl.storage.records import Json
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.runtime import CPU, torch_generator

SAMPLE_ROWS, QUOTED = 4_000, 1_000
CARDS, DOMAINS, EXAMPLES, TEXTS, WORDS = 8, 6, 4, 3, 8
"""How many of each are shown."""


class Meaning(NamedTuple):
    """What goes with the low and the high end of some score."""

    traversal: Sequence[Picture] = ()
    """One image that is decoded as it moves from the low end to the high one."""
    examples: Sequence[Picture] = ()
    texts: Sequence[tuple[list[str], list[str]]] = ()
    """The telling words and the texts at the low end, and those at the high one."""
    columns: Sequence[tuple[str, float]] = ()
    """The columns that correlate most with it, and their correlations."""


class Meanings:
    """Describes a model's latents from training rows."""

    def __init__(self, model: Model, prepared: Prepared) -> None:
        self.model = model
        self.reader = model.preprocessing.reader
        summary, self.paths = prepared.summary, prepared.summary.paths
        step = len(prepared.training) // summary.text_step // QUOTED + 1
        self.texts = {name: list(map(excerpt, own[::step])) for name, own in summary.texts.items()}
        self.rows = prepared.training.sample(SAMPLE_ROWS, torch_generator(0, "report"))
        self.z = model.representation.training_latents(self.rows, CPU).x
        self.quoted = prepared.training.x[:: summary.text_step * step]
        """The rows whose `texts` were kept."""
        fields = self.reader.fields if model.representation.keeps_columns else []
        self.text_of = {i: f.name for f in fields if f.name in self.texts for i in f.columns}
        """The column of text that a latent comes from, if it does."""

    def of_prediction(self) -> Meaning:
        """Describe the number, the log-odds, or the logits' first principal component."""
        outputs = self.model.outputs_of_latents(self.z)
        if outputs.shape[1] > 2:
            centred = outputs - outputs.mean(1, keepdim=True)
            outputs = torch.linalg.svd(centred - centred.mean(0), full_matrices=False).U[:, :1]
        return self._of_rows(outputs[:, -1] - outputs[:, :-1].sum(1))

    def of_directions(self) -> Iterator[tuple[str, Meaning]]:
        """Name and describe each direction that was found to be a shortcut."""
        predictor = self.model.predictor
        for finding in (own for own in predictor.findings if own.kind == "direction"):
            text = next(filter(None, map(self.text_of.get, finding.latents)), None)
            z = (self.quoted if text else self.z)[:, self.model.selected]
            for number, score in enumerate((z @ predictor.axes.cpu()).T[:EXAMPLES], start=1):
                name = f"Direction {number} ({'removed' if finding.removed else 'kept'})"
                yield name, self._of_text(text, score) if text else self._of_rows(score)

    def of_latent(self, latent: int) -> Meaning:
        if text := self.text_of.get(latent):
            return self._of_text(text, self.quoted[:, latent])
        return self._of_rows(self.z[:, latent])

    def cards(self, latents: list[Json]) -> list[Json]:
        """Choose the removed latents, and the most important ones that are no user's column.

        Each gets a `status` in words, and its `kind`: removed, suspect or used.
        """
        if self.model.representation.keeps_columns:
            latents = [own for own in latents if own["latent"] in self.text_of]
        removed, used = ([own for own in latents if own[key]] for key in ("removed", "used"))
        cards, findings = [], [f for f in self.model.predictor.findings if f.kind != "direction"]
        for own in removed[:CARDS] + used[:CARDS]:
            found = [finding for finding in findings if own["latent"] in finding.latents]
            is_struck = any(finding.kind == "nuisance" for finding in found)
            if own["removed"] and any(finding.removed for finding in found):
                kind, status = "removed", "Struck out" if is_struck else "Removed as a shortcut"
            elif own["removed"]:
                kind, status = "suspect", "Struck out, but the model may still follow it"
            elif found:
                kind, status = "suspect", "Used, although it may be a shortcut"
            else:
                kind, status = "used", "Used" if own["in_blanket"] else "Used, outside the blanket"
            cards.append(own | {"kind": kind, "status": status})
        return cards

    def correlations_plot(self, latents: list[Json]) -> str | None:
        """Plot the correlations of a VAE's latents with the label, with a dot for each domain."""
        if self.model.representation.keeps_columns or not latents:
            return None
        shown = sorted(latents, key=lambda own: not own["removed"])[: 2 * CARDS]
        axes = figures.new_plot((6.4, 2.4), "", "correlation with the label")
        axes.axhline(0, color=GREY, linewidth=0.8)
        for place, own in enumerate(shown):
            values = list(self.correlations(own["latent"]).values())
            colour = ORANGE if own["removed"] else BLUE if own["used"] else GREY
            axes.plot(np.full(len(values), place), values, "o-", color=colour, markersize=4)
        axes.set_xticks(range(len(shown)), [own["name"] for own in shown], fontsize=7)
        return figures.plot_url(axes)

    def correlations(self, latent: int) -> dict[str, float]:
        """Correlate a latent with the label, in the largest domains.

        Each of three or more classes is coded as the latent's mean in that class.
        """
        rows, z = self.rows, self.z[:, latent]
        label = rows.y.float()
        if (rows.classes or 0) > 2:
            label = (rows.y.bincount(z) / rows.y.bincount().clamp(min=1))[rows.y].float()
        found = {}
        for u in sorted(rows.u.bincount().argsort(descending=True, stable=True)[:DOMAINS].tolist()):
            pair = torch.stack([z, label])[:, rows.u == u]
            if pair.shape[1] >= MIN_ROWS and pair.std(1).all():
                found[rows.domains[u]] = float(pair.corrcoef()[0, 1])
        return found

    def _of_text(self, column: str, score: Tensor) -> Meaning:
        """Quote the texts at both ends, and the words whose presence correlates most with each."""
        texts, centred, rows = self.texts[column], (score - score.mean()).numpy(), defaultdict(list)
        for row, text in enumerate(texts):
            for word in dict.fromkeys(re.findall(r"\w\w+", text.lower())):
                rows[word].append(row)
        links = {
            word: centred[own].sum() / (len(own) * (len(texts) - len(own))) ** 0.5
            for word, own in rows.items()
            if MIN_PEOPLE <= len(own) < len(texts)
        }
        words = sorted(links, key=links.__getitem__)
        quotes = list(dict.fromkeys(texts[row] for row in centred.argsort()))
        low = [word for word in words[:WORDS] if links[word] < 0], quotes[:TEXTS]
        high = [word for word in words[::-1][:WORDS] if links[word] > 0], quotes[::-1][:TEXTS]
        return Meaning(texts=[low, high])

    def _of_rows(self, score: Tensor) -> Meaning:
        x, score = self.rows.x, (score - score.mean()) / score.std().clamp(min=1e-12)
        order = score.argsort()
        ends = torch.cat([order[:EXAMPLES], order[-EXAMPLES:]])
        if self.reader.image_shape:
            # A typical row is decoded as its score changes, with the other latents following.
            start, direction = self.z[score.abs().argmin()], score @ self.z / len(score)
            first, last = score.quantile(torch.tensor([0.02, 0.98])).tolist()
            moved = start + torch.linspace(first, last, 2 * EXAMPLES)[:, None] * direction
            draw = partial(pixel_pictures, self.model.preprocessing, reference=x)
            return Meaning(draw(self.model.representation.decode(moved, CPU)), draw(x[ends]))
        if self.paths:
            paths = [self.paths[row] for row in self.rows.origin[ends]]
            return Meaning(examples=figures.thumbnails(paths))
        correlations = score @ x / (len(score) - 1) / x.std(0).clamp(min=1e-12)
        top = correlations.abs().argsort(descending=True)[:EXAMPLES].tolist()
        return Meaning(columns=[(self.reader.names[i], correlations[i].item()) for i in top])
