"""What a latent or a shift axis stands for, in terms of the inputs."""

import base64
import io
from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from cmbrl.inputs.images.decode import UnreadableImage, decode, file_bytes
from cmbrl.inputs.prepare import Prepared
from cmbrl.model import Model
from cmbrl.rows import Rows
from cmbrl.runtime import CPU, torch_generator

SHOWN_LATENTS, SHOWN_AXES, SHOWN_COLUMNS, SHOWN_EXAMPLES = 8, 4, 4, 4
SAMPLE_ROWS = 5_000
THUMBNAIL = (96, 96)


@dataclass(frozen=True)
class Picture:
    url: str
    caption: str = ""


@dataclass(frozen=True)
class Meaning:
    name: str
    pictures: list[Picture] = field(default_factory=list)
    """From the low end to the high one."""
    columns: list[tuple[str, float]] = field(default_factory=list)
    """With their correlations."""


def data_url(content: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


class Meanings:
    """Reads training rows only."""

    def __init__(self, model: Model, prepared: Prepared) -> None:
        self.model, self.paths = model, prepared.summary.paths
        self.rows: Rows = prepared.training.sample(SAMPLE_ROWS, torch_generator(0, "report"))
        self.z = model.representation.training_latents(self.rows, CPU).x
        self.shape = model.preprocessing.reader.image_shape
        self.kind = "traversals" if self.shape else "examples" if self.paths else "columns"

    def of_blanket(self) -> list[Meaning]:
        """Describe the most informative latents that the model uses."""
        selected, names = self.model.used, self.model.latent_names()
        tests = [test for test in self.model.blanket.last_tests() if test.latent in selected]
        strongest = sorted(tests, key=lambda test: -test.estimate)[:SHOWN_LATENTS]
        return [self._of(names[test.latent], self.z[:, test.latent]) for test in strongest]

    def of_axes(self) -> list[Meaning]:
        positions = self.z[:, self.model.blanket.selected] @ self.model.predictor.axes.cpu()
        shown = enumerate(positions.T[:SHOWN_AXES], start=1)
        return [self._of(f"Shift axis {number}", position) for number, position in shown]

    def _of(self, name: str, position: Tensor) -> Meaning:
        position = (position - position.mean()) / position.std().clamp(min=1e-12)
        if self.shape:
            return Meaning(name, self._traversal(position, self.shape))
        if self.paths:
            return Meaning(name, self._examples(position, self.paths))
        spread = self.rows.x.std(0).clamp(min=1e-12)
        correlations = position @ self.rows.x / (len(position) - 1) / spread
        top = correlations.abs().argsort(descending=True)[:SHOWN_COLUMNS].tolist()
        names = self.model.preprocessing.reader.names
        return Meaning(name, columns=[(names[i], correlations[i].item()) for i in top])

    def _traversal(self, position: Tensor, shape: list[int]) -> list[Picture]:
        """Decode a typical row as it moves that way, with the other latents following."""
        direction = position @ self.z / len(position)
        start = self.z[position.abs().argmin()]
        first, last = position.quantile(torch.tensor([0.02, 0.98])).tolist()
        moved = start + torch.linspace(first, last, 2 * SHOWN_EXAMPLES)[:, None] * direction
        undo = self.model.preprocessing.scaler.undo
        low, high = undo(torch.stack(self.rows.x.aminmax(dim=0))).aminmax()
        images = (undo(self.model.representation.decode(moved, CPU)) - low) / (high - low)
        return [Picture(_encoded(image.view(shape), "png")) for image in images]

    def _examples(self, position: Tensor, paths: list[str]) -> list[Picture]:
        order = self.rows.origin[position.argsort()].tolist()
        pictures = []
        for path in (paths[row] for row in order[:SHOWN_EXAMPLES] + order[-SHOWN_EXAMPLES:]):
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
