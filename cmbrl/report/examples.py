"""Show what a concept picks out, by the training inputs that have least and most of it."""

import re

import numpy as np
import torch

from cmbrl.concepts.training import MeasuredRows
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.prepare import Prepared
from cmbrl.inputs.reader import EXCERPT_LENGTH, excerpt
from cmbrl.inputs.text.words import pattern_of
from cmbrl.report.figures import pixel_pictures, thumbnails
from cmbrl.report.latents import EXAMPLES, TEXTS, Meaning
from cmbrl.storage.records import Json
from cmbrl.utils.rows import positions


class ConceptExamples:
    def __init__(self, prepared: Prepared, measured: MeasuredRows) -> None:
        self.prepared, self.measured = prepared, measured

    def of_concept(self, concept: Json) -> Meaning | None:
        """Illustrate an entry of the reliance. Only what was measured needs examples."""
        if concept["kind"] in ("column", "domain", "attribute"):
            return None
        word = pattern_of([concept["name"]]) if concept["kind"] == "word" else None
        return self._at_ends(self.measured.amounts(concept["nuisance"]), word)

    def of_nuisance(self, name: str) -> list[tuple[str, Meaning]]:
        """Illustrate a nuisance that was not given row by row, under a heading for each strip."""
        nuisance = next((own for own in self.prepared.nuisances if own.name == name), None)
        if nuisance is None or not name.startswith(("concept:", "property:")):
            return []
        values = nuisance.values[self.measured.rows.origin].numpy()
        if nuisance.levels is None:
            strips = {"From {!r} to {!r}".format(*nuisance.ends): values}
        else:
            others = np.where(np.isnan(values), np.nan, 0)
            levels = enumerate(nuisance.levels[: 2 * EXAMPLES])
            strips = {f"Others, then {level!r}": others + (values == i) for i, level in levels}
        found = [(title, self._at_ends(amounts)) for title, amounts in strips.items()]
        return [(title, meaning) for title, meaning in found if meaning]

    def _at_ends(self, amounts: Array, word: re.Pattern[str] | None = None) -> Meaning | None:
        summary, rows = self.prepared.summary, self.measured.rows
        order = torch.from_numpy(amounts.argsort(kind="stable")[: np.isfinite(amounts).sum()])
        ends = torch.cat([order[:EXAMPLES], order[-EXAMPLES:]])
        if summary.paths:
            return Meaning(examples=thumbnails([summary.paths[row] for row in rows.origin[ends]]))
        if (preprocessing := self.prepared.preprocessing).reader.image_shape:
            return Meaning(examples=pixel_pictures(preprocessing, rows.x[ends], rows.x))
        if not summary.texts:
            return None
        kept = positions(self.prepared.training.origin, rows.origin[ends]) // summary.text_step
        texts = ["\n".join(own[row] for own in summary.texts.values()) for row in kept]
        quotes = [_around(word, text) for text in texts]
        return Meaning(texts=[([], quotes[:TEXTS]), ([], quotes[::-1][:TEXTS])])


def _around(word: re.Pattern[str] | None, text: str) -> str:
    """Quote a text from shortly before a word, or else from its beginning."""
    match = word.search(text) if word else None
    start = max(match.start() - EXCERPT_LENGTH // 2, 0) if match else 0
    return "…" * bool(start) + excerpt(text[start:])
