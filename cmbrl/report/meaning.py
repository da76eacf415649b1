"""Show what a latent, a direction or a text's score stands for, by the inputs at its two ends."""

import io
from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from cmbrl.inputs.images.decode import UnreadableImage, decode, file_bytes
from cmbrl.inputs.prepare import Prepared, excerpt_rows
from cmbrl.model.trained import Model
from cmbrl.report.templates import data_url
from cmbrl.utils.outputs import blanked
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator

SHOWN_LATENTS, SHOWN_AXES, SHOWN_COLUMNS, SHOWN_EXAMPLES = 6, 4, 4, 4
SHOWN_TEXTS = 3
SAMPLE_ROWS, RANKING_ROWS = 2_000, 50
THUMBNAIL = (96, 96)


@dataclass(frozen=True)
class Picture:
    url: str
    caption: str = ""


@dataclass(frozen=True)
class Meaning:
    name: str
    kind: str = ""
    pictures: list[Picture] = field(default_factory=list)
    """From the low end to the high one."""
    texts: list[list[str]] = field(default_factory=list)
    """At the low end, and at the high one."""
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
        self.kind = "traversals" if self.shape else "examples" if self.paths else "columns"
        self.own_columns = model.representation.vae is None and bool(self.fields)

    def of_used(self) -> list[Meaning]:
        """Describe the prediction and the latents that move it most, unless they are columns."""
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
        found = [self._of("The prediction as a whole", _main_way(whole))]
        if self.model.representation.vae is None:
            return found
        z, names, used = self.z[:RANKING_ROWS], self.model.latent_names(), self.model.used
        changed = torch.cat([blanked(z, [latent]) for latent in used])
        moved = self.model.outputs_of_latents(changed).view(len(used), len(z), -1) - whole[: len(z)]
        top = [used[i] for i in moved.square().sum((1, 2)).argsort(descending=True)[:SHOWN_LATENTS]]
        return found + [self._of(f"Pattern {names[i]}", self.z[:, i]) for i in top]

    def of_shortcuts(self) -> list[Meaning]:
        """Describe both ends of each direction that shifts, and of each suspect part of a text."""
        predictor, found = self.model.predictor, []
        for finding in predictor.findings:
            title = "removed" if finding.removed else "kept"
            text = next(
                (
                    f.name
                    for f in self.fields
                    if f.name in self.texts and set(f.columns) & set(finding.latents)
                ),
                None,
            )
            quotes = text is not None and self.own_columns
            if finding.kind == "direction":
                z = (self.quoted if quotes else self.z)[:, self.model.blanket.selected]
                for number, position in enumerate(
                    (z @ predictor.axes.cpu()).T[:SHOWN_AXES], start=1
                ):
                    name = f"Direction {number} ({title})"
                    found.append(
                        self._of_text(name, text, position)
                        if text and quotes
                        else self._of(name, position)
                    )
            elif text and quotes:
                name = f"{self.model.name_of(finding)} ({title})"
                found.append(self._of_text(name, text, self.quoted[:, finding.latents[0]]))
        return found[:SHOWN_LATENTS]

    def _of_text(self, name: str, column: str, position: Tensor) -> Meaning:
        ordered = list(
            dict.fromkeys(self.texts[column][row] for row in position.argsort().tolist())
        )
        return Meaning(name, texts=[ordered[:SHOWN_TEXTS], ordered[::-1][:SHOWN_TEXTS]])

    def _of(self, name: str, position: Tensor) -> Meaning:
        position = (position - position.mean()) / position.std().clamp(min=1e-12)
        if self.shape:
            return Meaning(name, self.kind, self._traversal(position))
        if self.paths:
            order = self.rows.origin[position.argsort()].tolist()
            ends = order[:SHOWN_EXAMPLES] + order[-SHOWN_EXAMPLES:]
            return Meaning(name, "examples ends", thumbnails([self.paths[row] for row in ends]))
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


def pixel_pictures(model: Model, x: Tensor, reference: Tensor) -> list[Picture]:
    """Draw scaled rows of pixels, with the range of the `reference` rows as black and white."""
    undo, shape = model.preprocessing.scaler.undo, model.preprocessing.reader.image_shape or []
    low, high = undo(torch.stack(reference.aminmax(dim=0))).aminmax()
    images = (undo(x) - low) / (high - low).clamp(min=1e-12)
    return [Picture(_encoded(image.view(shape), "png")) for image in images]


def thumbnails(paths: list[str]) -> list[Picture]:
    pictures = []
    for path in paths:
        try:
            url = _encoded(decode(file_bytes(path), THUMBNAIL), "jpeg")
        except UnreadableImage:  # It was moved after it was read.
            continue
        pictures.append(Picture(url, "/".join(Path(path).parts[-3:])[:200]))
    return pictures


def _encoded(image: Tensor, kind: str) -> str:
    """One channel is drawn grey, and the first three of several as red, green and blue."""
    rgb = image.expand(3, -1, -1) if len(image) == 1 else pad(image, (0, 0, 0, 0, 0, 1))[:3]
    buffer = io.BytesIO()
    Image.fromarray((255 * rgb.clamp(0, 1)).round().byte().permute(1, 2, 0).numpy()).save(
        buffer, kind
    )
    return data_url(buffer.getvalue(), kind)
