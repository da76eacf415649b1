"""Show what a latent, a direction or a text's score stands for, by the inputs at its two ends."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cmbrl.inputs.prepare import Prepared, excerpt_rows
from cmbrl.model.trained import Model
from cmbrl.report.figures import (
    BLUE,
    GREY,
    ORANGE,
    Picture,
    new_plot,
    pixel_pictures,
    plot_url,
    thumbnails,
)
from cmbrl.shortcuts.slopes import MIN_ROWS
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import blanking_effects
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.runtime import CPU, torch_generator

SAMPLE_ROWS = 4_000
CARDS, DOMAINS, EXAMPLES, TEXTS, WORDS = 8, 6, 4, 3, 8
"""How many of each are shown."""


class Meaning(NamedTuple):
    """What goes with the low and the high end of some score."""

    name: str
    traversal: Sequence[Picture] = ()
    """One image that is decoded as it moves from the low end to the high one."""
    examples: Sequence[Picture] = ()
    texts: Sequence[list[str]] = ()
    """The texts at the low end, and those at the high one."""
    words: Sequence[list[str]] = ()
    columns: Sequence[tuple[str, float]] = ()
    """The columns that correlate most with it, and their correlations."""


class LatentCard(NamedTuple):
    latent: Json
    """Its entry in metrics.json."""
    meaning: Meaning
    correlations: dict[str, float]
    kind: str
    """`removed`, `suspect` or `used`."""
    status: str


class Meanings:
    """Describes a model's latents from training rows."""

    def __init__(self, model: Model, prepared: Prepared) -> None:
        self.model = model
        self.reader = model.preprocessing.reader
        self.paths, self.texts = prepared.summary.paths, prepared.summary.texts
        self.rows = prepared.training.sample(SAMPLE_ROWS, torch_generator(0, "report"))
        self.z = model.representation.training_latents(self.rows, CPU).x
        self.quoted = prepared.training.x[excerpt_rows(prepared.training)]
        """The rows whose `texts` were kept."""
        self.own_columns = model.representation.keeps_columns and bool(self.reader.fields)

    def of_prediction(self) -> list[Meaning]:
        """Describe the prediction as a whole or, for a table, what each text adds to it."""
        if not self.model.used:
            return []
        if not self.own_columns:
            whole = _as_one_score(self.model.outputs_of_latents(self.z))
            return [self._of_rows("The prediction as a whole", whole)]
        fields = [field for field in self.model.needed_fields() if field.name in self.texts]
        if not fields:
            return []
        effects = blanking_effects(
            lambda x: self.model.outputs(x, "cpu"), self.quoted, [own.columns for own in fields]
        )
        return [
            self._of_text(f"{own.name}: what moves the prediction", own.name, _as_one_score(effect))
            for own, effect in zip(fields, effects, strict=True)
        ]

    def of_directions(self) -> Iterator[Meaning]:
        """Describe both ends of each direction that was found to be a shortcut."""
        predictor = self.model.predictor
        for finding in (own for own in predictor.findings if own.kind == "direction"):
            text = self._text_column(finding.latents)
            z = (self.quoted if text else self.z)[:, self.model.selected]
            for number, score in enumerate((z @ predictor.axes.cpu()).T[:EXAMPLES], start=1):
                name = f"Direction {number} ({'removed' if finding.removed else 'kept'})"
                yield self._of_text(name, text, score) if text else self._of_rows(name, score)

    def cards(self, latents: list[Json]) -> list[LatentCard]:
        """Describe the removed latents, and the most important ones that are no user's column."""
        if self.model.representation.keeps_columns:
            latents = [own for own in latents if self._text_column([own["latent"]])]
        removed = [own for own in latents if own["removed"]]
        used = [own for own in latents if own["used"]]
        return [self._card(own) for own in removed[:CARDS] + used[:CARDS]]

    def correlations_plot(self, latents: list[Json]) -> str | None:
        """Plot the correlations of a VAE's latents with the label, with a dot for each domain."""
        if self.model.representation.keeps_columns or not latents:
            return None
        shown = sorted(latents, key=lambda own: not own["removed"])[: 2 * CARDS]
        axes = new_plot((6.4, 2.4), "", "correlation with the label")
        axes.axhline(0, color=GREY, linewidth=0.8)
        for place, own in enumerate(shown):
            values = list(self._correlations(own["latent"]).values())
            colour = ORANGE if own["removed"] else BLUE if own["used"] else GREY
            axes.plot(np.full(len(values), place), values, "o-", color=colour, markersize=4)
        axes.set_xticks(range(len(shown)), [own["name"] for own in shown], fontsize=7)
        return plot_url(axes)

    def _card(self, own: Json) -> LatentCard:
        latent, name = own["latent"], own["name"]
        findings = self.model.predictor.findings
        findings = [f for f in findings if f.kind != "direction" and latent in f.latents]
        is_struck = any(finding.kind == "nuisance" for finding in findings)
        if own["removed"] and any(finding.removed for finding in findings):
            kind, status = "removed", "Struck out" if is_struck else "Removed as a shortcut"
        elif own["removed"]:
            kind, status = "suspect", "Struck out, but the model may still follow it"
        elif findings:
            kind, status = "suspect", "Used, although it may be a shortcut"
        else:
            kind, status = "used", "Used" if own["in_blanket"] else "Used, but not in the blanket"
        if text := self._text_column([latent]):
            meaning = self._of_text(name, text, self.quoted[:, latent])
        else:
            meaning = self._of_rows(name, self.z[:, latent])
        return LatentCard(own, meaning, self._correlations(latent), kind, status)

    def _correlations(self, latent: int) -> dict[str, float]:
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

    def _text_column(self, latents: list[int]) -> str | None:
        """Name the column of text that one of these latents comes from."""
        for field in self.reader.fields if self.own_columns else []:
            if field.name in self.texts and set(field.columns).intersection(latents):
                return field.name
        return None

    def _of_text(self, name: str, column: str, score: Tensor) -> Meaning:
        texts = self.texts[column]
        ordered = list(dict.fromkeys(texts[row] for row in score.argsort().tolist()))
        ends = [ordered[:TEXTS], ordered[::-1][:TEXTS]]
        return Meaning(name, texts=ends, words=_correlated_words(texts, score))

    def _of_rows(self, name: str, score: Tensor) -> Meaning:
        x = self.rows.x
        score = (score - score.mean()) / score.std().clamp(min=1e-12)
        order = score.argsort()
        ends = torch.cat([order[:EXAMPLES], order[-EXAMPLES:]])
        if self.reader.image_shape:
            return Meaning(name, self._traversal(score), pixel_pictures(self.model, x[ends], x))
        if self.paths:
            paths = [self.paths[row] for row in self.rows.origin[ends]]
            return Meaning(name, examples=thumbnails(paths))
        correlations = score @ x / (len(score) - 1) / x.std(0).clamp(min=1e-12)
        top = correlations.abs().argsort(descending=True)[:EXAMPLES].tolist()
        return Meaning(name, columns=[(self.reader.names[i], correlations[i].item()) for i in top])

    def _traversal(self, score: Tensor) -> list[Picture]:
        """Decode a typical row as its score changes, with the other latents following."""
        direction = score @ self.z / len(score)
        start = self.z[score.abs().argmin()]
        first, last = score.quantile(torch.tensor([0.02, 0.98])).tolist()
        moved = start + torch.linspace(first, last, 2 * EXAMPLES)[:, None] * direction
        return pixel_pictures(self.model, self.model.representation.decode(moved, CPU), self.rows.x)


def _as_one_score(outputs: Tensor) -> Tensor:
    """Reduce outputs to the number, the log-odds, or the logits' first principal component."""
    if outputs.shape[1] == 1:
        return outputs[:, 0]
    if outputs.shape[1] == 2:
        return outputs[:, 1] - outputs[:, 0]
    centred = outputs - outputs.mean(1, keepdim=True)
    return torch.linalg.svd(centred - centred.mean(0), full_matrices=False).U[:, 0]


def _correlated_words(texts: list[str], score: Tensor) -> list[list[str]]:
    """List the words whose presence correlates most with a low score, and with a high one."""
    rows = defaultdict(list)
    for row, text in enumerate(texts):
        for word in dict.fromkeys(re.findall(r"\w\w+", text.lower())):
            rows[word].append(row)
    centred = (score - score.mean()).numpy()
    links = {
        word: centred[own].sum() / (len(own) * (len(texts) - len(own))) ** 0.5
        for word, own in rows.items()
        if MIN_PEOPLE <= len(own) < len(texts)
    }
    ordered = sorted(links, key=links.__getitem__)
    low, high = ordered[:WORDS], ordered[::-1][:WORDS]
    return [[word for word in low if links[word] < 0], [word for word in high if links[word] > 0]]
