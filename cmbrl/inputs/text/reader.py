"""The text columns of a table, which share one sentence encoder.

Each text has two matrices of features: the TF-IDF of its *words*, and its sentence vector, the
*meaning*. Its columns are linear maps of those. At first they are the topics alone, and a trained
model also has the label scores of Phase III.
"""

import heapq
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from cmbrl.errors import InputError
from cmbrl.inputs import hub
from cmbrl.inputs.reader import Reading, Setup
from cmbrl.inputs.text.encoder import SentenceEncoder
from cmbrl.inputs.text.words import WORD, Vocabulary, without, word_counts
from cmbrl.inputs.wide import LinearMap, Matrix, WideFeatures, common_columns, fit_topics, people_of
from cmbrl.params.concepts import named_words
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
    hidden: list[str] = field(default_factory=list)
    """The words that the user named as a nuisance. They are deleted before anything is read."""
    punctuation: bool = False
    """Whether punctuation marks count as words. They tell more of a source than of a meaning."""

    @classmethod
    def fit(
        cls, columns: Mapping[str, list[str]], labels: Rows, setup: Setup
    ) -> tuple[Self, Reading]:
        """Learn each column's vocabulary and topics, and read these rows."""
        hidden = named_words(setup.params.data.nuisance)
        columns = {name: without(hidden, texts) for name, texts in columns.items()}
        if blank := [name for name, texts in columns.items() if len(set(texts)) < 2]:
            raise InputError(f"The text column {blank[0]!r} is empty or constant. Leave it out.")
        if not columns:
            return cls(), Reading(np.empty((len(labels), 0)))
        given = hub.chosen_backbone(setup.backbone, setup.params.data.text_backbone)
        fitted = cls(encoder=None if given is None else SentenceEncoder.of(given), hidden=hidden)
        matrices: dict[int, Matrix] = {}
        for name, texts in columns.items():
            counts = word_counts(texts, fitted.punctuation)
            person = people_of(counts, labels)
            buckets = common_columns(counts, person)
            if person.max() + 1 < MIN_PEOPLE or not (fitted.encoder or len(buckets)):
                raise InputError(
                    f"No word of the text column {name!r} is used by {MIN_PEOPLE} people or more "
                    "(groups, or else different texts), and a model stores no rarer one. Give more "
                    "rows or smaller groups, or leave the column out."
                )
            idf = 1 + np.log(len(texts) / np.bincount(counts[:, buckets].indices))
            fitted.vocabularies[name] = Vocabulary(buckets, idf)
            matrices |= fitted._matrices(name, texts, counts, setup.params.device)
            last = max(matrices)
            topics = fit_topics("topic", last, matrices[last], labels, person, setup.params.seed)
            fitted.maps.append(topics)
        return fitted, fitted._reading(matrices, len(labels))

    def read(self, columns: Mapping[str, list[str]], rows: int, device: str) -> Reading:
        """Compute the values of these columns. Those of any other text column stay unknown."""
        matrices: dict[int, Matrix] = {}
        for name, texts in columns.items():
            texts = without(self.hidden, texts)
            matrices |= self._matrices(name, texts, word_counts(texts, self.punctuation), device)
        return self._reading(matrices, rows)

    def strongest_words(self, name: str, texts: list[str], count: int) -> list[list[str]]:
        """List for each text the words with the largest part in its column's scores or topics."""
        vocabulary, source = self.vocabularies[name], 2 * list(self.vocabularies).index(name)
        weights = [linear.weights for linear in self.maps if linear.source == source + WORDS][-1]
        found = [sorted({*re.findall(WORD, own.lower())}) for own in without(self.hidden, texts)]
        distinct = sorted({word for words in found for word in words}) or [""]
        known = word_counts(distinct, self.punctuation)[:, vocabulary.buckets]
        sizes = known @ (vocabulary.idf * np.linalg.norm(weights, axis=1))
        size = dict(zip(distinct, sizes.tolist(), strict=True))
        return [heapq.nlargest(count, filter(size.get, words), size.__getitem__) for words in found]

    def with_scores(self, maps: Sequence[LinearMap]) -> Self:
        return replace(self, maps=[*self.maps, *maps])

    def parts(self) -> list[tuple[str, list[str]]]:
        """List each map's text column, and the names of its values."""
        parts = []
        for linear in self.maps:
            column = list(self.vocabularies)[(linear.source or 0) // 2]
            parts.append((column, [f"{column}: {name}" for name in linear.names]))
        return parts

    def _matrices(
        self, name: str, texts: list[str], counts: Matrix, device: str
    ) -> dict[int, Matrix]:
        first = 2 * list(self.vocabularies).index(name)
        found: dict[int, Matrix] = {first + WORDS: self.vocabularies[name].tf_idf(counts)}
        if self.encoder is not None:
            found[first + MEANING] = self.encoder.embed(texts, resolve_device(device)).numpy()
        return found

    def _reading(self, matrices: Mapping[Any, Matrix], rows: int) -> Reading:
        blocks, wide = [], []
        for linear in self.maps:
            if linear.source in matrices:
                blocks.append(linear(matrices[linear.source].astype(float)))
            else:
                blocks.append(np.full((rows, len(linear.names)), np.nan))
        owners = [column for column, names in self.parts() for _ in names]
        for source, matrix in matrices.items():
            column, name = list(self.vocabularies)[source // 2], ("words", "meaning")[source % 2]
            topics = [i for i in range(-len(owners), 0) if owners[i] == column]
            weights = next((own.weights for own in self.maps if own.source == source), None)
            wide.append(WideFeatures(name, source, matrix, topics, weights))
        return Reading(np.hstack(blocks), wide=wide)

    def save(self, folder: Path) -> list[str]:
        """Write the files, and return the columns' names for `load`."""
        if words := list(self.vocabularies.values()):
            parts = vars(self) | {"vocabularies": words, "encoder": self.encoder is not None}
            save_parts(folder, "text", **parts)
        if self.encoder is not None:
            self.encoder.save(folder)
        return list(self.vocabularies)

    @classmethod
    def load(cls, folder: Path, names: list[str], trust: Trust) -> Self:
        if not names:
            return cls()
        parts = load_parts(folder, "text", (Vocabulary, LinearMap), required=True)
        encoder = SentenceEncoder.load(folder, trust) if parts.pop("encoder") else None
        return cls(dict(zip(names, parts.pop("vocabularies"), strict=True)), encoder, **parts)
