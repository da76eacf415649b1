"""The text columns of a table, which share one sentence encoder.

Each text has two matrices of features: the TF-IDF of its *words*, and its sentence vector, the
*meaning*. Its columns are linear maps of those. At first they are the topics alone, and a trained
model also has the label scores of Phase III.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.reader import Reading, Setup
from cmbrl.inputs.text.encoder import SentenceEncoder
from cmbrl.inputs.text.words import Vocabulary, word_counts
from cmbrl.inputs.wide import LinearMap, Matrix, WideFeatures, fit_topics, people_of
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.storage.records import Trust
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import resolve_device

WORDS, MEANING = 0, 1
"""The matrices of the text column number i are the sources 2 i + WORDS and 2 i + MEANING."""


@dataclass(frozen=True)
class TextColumns:
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    """By the name of the column."""
    encoder: SentenceEncoder | None = None
    """None if the words alone are read. The topics then come from the words."""
    maps: list[LinearMap] = field(default_factory=list)

    @classmethod
    def fit(
        cls, columns: Mapping[str, list[str]], labels: Rows, setup: Setup
    ) -> tuple[Self, Reading]:
        """Learn each column's vocabulary and topics, and read these rows."""
        if blank := [name for name, texts in columns.items() if len(set(texts)) < 2]:
            raise InputError(f"The text column {blank[0]!r} is empty or constant. Leave it out.")
        fitted = cls(encoder=_chosen_encoder(setup) if columns else None)
        matrices: dict[int, Matrix] = {}
        for name, texts in columns.items():
            counts = word_counts(texts)
            person = people_of(counts, labels)
            vocabulary = fitted.vocabularies[name] = Vocabulary.fit(counts, person)
            if person.max() + 1 < MIN_PEOPLE or not (fitted.encoder or len(vocabulary.buckets)):
                raise InputError(
                    f"No word of the text column {name!r} is used by {MIN_PEOPLE} people or more "
                    "(groups, or else different texts), and a model stores no rarer one. Give more "
                    "rows or smaller groups, or leave the column out."
                )
            matrices |= fitted._matrices(name, texts, counts, setup.params.device)
            last = max(matrices)
            topics = fit_topics("topic", last, matrices[last], labels, person, setup.params.seed)
            fitted.maps.append(topics)
        return fitted, fitted._reading(matrices, len(labels))

    def read(self, columns: Mapping[str, list[str]], rows: int, device: str) -> Reading:
        """Compute the values of these columns. Those of any other text column stay unknown."""
        matrices: dict[int, Matrix] = {}
        for name, texts in columns.items():
            matrices |= self._matrices(name, texts, word_counts(texts), device)
        return self._reading(matrices, rows)

    def with_scores(self, maps: Sequence[LinearMap]) -> Self:
        return replace(self, maps=[*self.maps, *maps])

    def parts(self) -> list[tuple[str, list[str]]]:
        """List each map's text column, and the names of its values."""
        columns = [self._column_of(linear.source) for linear in self.maps]
        return [
            (column, [f"{column}: {name}" for name in linear.names])
            for column, linear in zip(columns, self.maps, strict=True)
        ]

    def _column_of(self, source: int | None) -> str:
        assert source is not None
        return list(self.vocabularies)[source // 2]

    def _matrices(
        self, name: str, texts: list[str], counts: Matrix, device: str
    ) -> dict[int, Matrix]:
        first = 2 * list(self.vocabularies).index(name)
        found: dict[int, Matrix] = {first + WORDS: self.vocabularies[name].tf_idf(counts)}
        if self.encoder is not None:
            found[first + MEANING] = self.encoder.embed(texts, resolve_device(device)).numpy()
        return found

    def _reading(self, matrices: Mapping[int, Matrix], rows: int) -> Reading:
        blocks: list[Array] = [np.empty((rows, 0))]
        for linear in self.maps:
            if linear.source is not None and linear.source in matrices:
                blocks.append(linear(matrices[linear.source].astype(float)))
            else:
                blocks.append(np.full((rows, len(linear.names)), np.nan))
        wide = [self._described(source, matrix) for source, matrix in matrices.items()]
        return Reading(np.hstack(blocks), wide=wide)

    def _described(self, source: int, matrix: Matrix) -> WideFeatures:
        owners = [column for column, names in self.parts() for _ in names]
        column = self._column_of(source)
        topics = [i for i in range(-len(owners), 0) if owners[i] == column]
        weights = next((linear.weights for linear in self.maps if linear.source == source), None)
        name = "words" if source % 2 == WORDS else "meaning"
        return WideFeatures(name, source, matrix, topics, weights)

    def save(self, folder: Path) -> list[str]:
        """Write the files, and return the columns' names for `load`."""
        if vocabularies := list(self.vocabularies.values()):
            has_encoder = self.encoder is not None
            save_parts(
                folder, "text", vocabularies=vocabularies, maps=self.maps, encoder=has_encoder
            )
        if self.encoder is not None:
            self.encoder.save(folder)
        return list(self.vocabularies)

    @classmethod
    def load(cls, folder: Path, names: list[str], trust: Trust) -> Self:
        if not names:
            return cls()
        parts = load_parts(folder, "text", (Vocabulary, LinearMap), required=True)
        encoder = SentenceEncoder.load(folder, trust) if parts["encoder"] else None
        return cls(dict(zip(names, parts["vocabularies"], strict=True)), encoder, parts["maps"])


def _chosen_encoder(setup: Setup) -> SentenceEncoder | None:
    if setup.backbone is not None:
        return SentenceEncoder.of_module(setup.backbone)
    name = setup.params.data.text_backbone
    return None if name.strip().lower() == "none" else SentenceEncoder.named(name)
