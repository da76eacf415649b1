"""Show what a latent, a direction or a text's score stands for, by the inputs at its two ends."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cmbrl.inputs.prepare import Prepared, excerpt_rows
from cmbrl.model.trained import Model
from cmbrl.report.pictures import Picture, pixel_pictures, thumbnails
from cmbrl.utils.outputs import blanked
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator

SHOWN_AXES, SHOWN_COLUMNS, SHOWN_EXAMPLES = 4, 4, 4
SHOWN_TEXTS, SHOWN_WORDS = 3, 8
SAMPLE_ROWS = 4_000


@dataclass(frozen=True)
class Meaning:
    name: str
    traversal: list[Picture] = field(default_factory=list)
    examples: list[Picture] = field(default_factory=list)
    """Both run from the low end to the high one."""
    texts: list[list[str]] = field(default_factory=list)
    """At the low end, and at the high one."""
    words: list[list[str]] = field(default_factory=list)
    """Those that go with each end."""
    columns: list[tuple[str, float]] = field(default_factory=list)
    """With their correlations."""


class Meanings:
    """Reads training rows only."""

    def __init__(self, model: Model, prepared: Prepared) -> None:
        self.model, self.paths, self.texts = model, prepared.summary.paths, prepared.summary.texts
        self.rows: Rows = prepared.training.sample(SAMPLE_ROWS, torch_generator(0, "report"))
        self.quoted = prepared.training.x[excerpt_rows(prepared.training)]
        self.z = model.representation.training_latents(self.rows, CPU).x
        self.shape, self.fields = (
            model.preprocessing.reader.image_shape,
            model.preprocessing.reader.fields,
        )
        self.kind = "pixels" if self.shape else "examples" if self.paths else "columns"
        self.own_columns = model.representation.vae is None and bool(self.fields)

    def of_used(self) -> list[Meaning]:
        """Describe the prediction as a whole, unless the latents are columns."""
        if not self.model.used or (self.own_columns and not self.texts):
            return []
        if self.own_columns:
            whole = self.model.outputs(self.quoted, "cpu")
            return [
                self._of_text(
                    f"{f.name}: what moves the prediction most",
                    f.name,
                    _main_way(whole - self.model.outputs(blanked(self.quoted, f.columns), "cpu")),
                )
                for f in self.model.needed_fields()
                if f.name in self.texts
            ]
        whole = self.model.outputs_of_latents(self.z)
        return [self._of("The prediction as a whole", _main_way(whole))]

    def is_learnt(self, latent: int) -> bool:
        """Whether it needs showing, as one of the user's own columns does not."""
        return self.model.representation.vae is not None or self._text_of([latent]) is not None

    def of_latent(self, latent: int) -> Meaning:
        name = self.model.latent_names()[latent]
        if text := self._text_of([latent]):
            return self._of_text(name, text, self.quoted[:, latent])
        return self._of(name, self.z[:, latent])

    def of_directions(self) -> list[Meaning]:
        """Describe both ends of each direction that shifts."""
        predictor, found = self.model.predictor, []
        for finding in (own for own in predictor.findings if own.kind == "direction"):
            text = self._text_of(finding.latents)
            z = (self.quoted if text else self.z)[:, self.model.blanket.selected]
            for number, position in enumerate((z @ predictor.axes.cpu()).T[:SHOWN_AXES], start=1):
                name = f"Direction {number} ({'removed' if finding.removed else 'kept'})"
                found.append(
                    self._of_text(name, text, position) if text else self._of(name, position)
                )
        return found

    def _text_of(self, latents: list[int]) -> str | None:
        """Name the column of text that one of these latents comes from."""
        found = (f.name for f in self.fields if f.name in self.texts and {*f.columns} & {*latents})
        return next(found, None) if self.own_columns else None

    def _of_text(self, name: str, column: str, position: Tensor) -> Meaning:
        texts = self.texts[column]
        ordered = list(dict.fromkeys(texts[row] for row in position.argsort().tolist()))
        ends = [ordered[:SHOWN_TEXTS], ordered[::-1][:SHOWN_TEXTS]]
        return Meaning(name, texts=ends, words=_telling_words(texts, position))

    def _of(self, name: str, position: Tensor) -> Meaning:
        position = (position - position.mean()) / position.std().clamp(min=1e-12)
        order = position.argsort()
        ends = torch.cat([order[:SHOWN_EXAMPLES], order[-SHOWN_EXAMPLES:]])
        if self.shape:
            examples = pixel_pictures(self.model, self.rows.x[ends], self.rows.x)
            return Meaning(name, self._traversal(position), examples)
        if self.paths:
            return Meaning(
                name, examples=thumbnails([self.paths[row] for row in self.rows.origin[ends]])
            )
        spread = self.rows.x.std(0).clamp(min=1e-12)
        correlations = position @ self.rows.x / (len(position) - 1) / spread
        top = correlations.abs().argsort(descending=True)[:SHOWN_COLUMNS].tolist()
        names = self.model.preprocessing.reader.names
        return Meaning(name, columns=[(names[i], correlations[i].item()) for i in top])

    def _traversal(self, position: Tensor) -> list[Picture]:
        """Decode a typical row as it moves that way, with the other latents following."""
        direction = position @ self.z / len(position)
        start = self.z[position.abs().argmin()]
        first, last = position.quantile(torch.tensor([0.02, 0.98])).tolist()
        moved = start + torch.linspace(first, last, 2 * SHOWN_EXAMPLES)[:, None] * direction
        return pixel_pictures(self.model, self.model.representation.decode(moved, CPU), self.rows.x)


def _main_way(outputs: Tensor) -> Tensor:
    """Reduce outputs to one figure for each row. Several classes give their main component."""
    if outputs.shape[1] <= 2:
        return outputs[:, -1] - outputs[:, 0] * (outputs.shape[1] - 1)
    centred = outputs - outputs.mean(1, keepdim=True)
    return torch.linalg.svd(centred - centred.mean(0), full_matrices=False).U[:, 0]


def _telling_words(texts: list[str], position: Tensor) -> list[list[str]]:
    """List the words whose presence correlates most with each end."""
    rows, centred = defaultdict(list), (position - position.mean()).numpy()
    for row, text in enumerate(texts):
        for word in dict.fromkeys(re.findall(r"\w\w+", text.lower())):
            rows[word].append(row)
    scores = {
        word: centred[own].sum() / (len(own) * (len(texts) - len(own))) ** 0.5
        for word, own in rows.items()
        if MIN_PEOPLE <= len(own) < len(texts)
    }
    ordered = sorted(scores, key=scores.__getitem__)
    low, high = ordered[:SHOWN_WORDS], ordered[::-1][:SHOWN_WORDS]
    return [[w for w in low if scores[w] < 0], [w for w in high if scores[w] > 0]]
