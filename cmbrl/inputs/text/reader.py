"""The text columns of a table, which share one sentence encoder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.projection import Projection, side_by_side
from cmbrl.inputs.reader import Reading, Setup
from cmbrl.inputs.text.encoder import SentenceEncoder
from cmbrl.inputs.text.features import TextFeatures
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.storage.records import Trust
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import resolve_device


@dataclass(frozen=True)
class TextColumns:
    features: dict[str, TextFeatures] = field(default_factory=dict)
    encoder: SentenceEncoder | None = None
    """None if the words alone are read."""

    @classmethod
    def fit(
        cls, columns: Mapping[str, list[str]], labels: Rows, setup: Setup
    ) -> tuple[Self, Reading]:
        """Return the columns' features, and their values for these rows."""
        params, encoder = setup.params, None
        if blank := [name for name, texts in columns.items() if len(set(texts)) < 2]:
            raise InputError(f"The text column {blank[0]!r} is empty or constant. Leave it out.")
        if columns and setup.backbone is not None:
            encoder = SentenceEncoder.of_module(setup.backbone)
        elif columns and params.data.text_backbone.strip().lower() != "none":
            encoder = SentenceEncoder.named(params.data.text_backbone)
        fitted, parts = cls({}, encoder), []
        for name, texts in columns.items():
            vectors = fitted.vectors(texts, params.device)
            fitted.features[name], found = TextFeatures.fit(
                name, texts, vectors, labels, params.seed
            )
            parts += found
        if not parts:
            return fitted, Reading(np.empty((len(labels), 0)))
        values, without_domain = side_by_side(parts)
        return fitted, Reading(values, without_domain=without_domain)

    def vectors(self, texts: list[str], device: str) -> Array | None:
        if self.encoder is None:
            return None
        return self.encoder.embed(texts, resolve_device(device)).double().numpy()

    def read(self, name: str, texts: list[str], device: str) -> Array:
        return self.features[name](texts, self.vectors(texts, device))

    def parts(self) -> list[tuple[str, list[str]]]:
        """Pair each column with the names of its values."""
        items = self.features.items()
        return [(name, [f"{name}: {part}" for part in found.names]) for name, found in items]

    def save(self, folder: Path) -> list[str]:
        """Write the files, and return the columns' names for `load`."""
        if features := list(self.features.values()):
            save_parts(folder, "text", features=features, encoder=self.encoder is not None)
        if self.encoder is not None:
            self.encoder.save(folder)
        return list(self.features)

    @classmethod
    def load(cls, folder: Path, names: list[str], trust: Trust) -> Self:
        if not names:
            return cls()
        parts = load_parts(folder, "text", (TextFeatures, Projection), required=True)
        encoder = SentenceEncoder.load(folder, trust) if parts["encoder"] else None
        return cls(dict(zip(names, parts["features"], strict=True)), encoder)
