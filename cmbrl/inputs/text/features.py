"""The features of one column of text: a score from its words, one from its meaning, and topics.

Each score is a cross-fitted linear prediction of the label. The topics are the main directions of
the sentence vectors. That leaves few enough columns to stand beside a table's own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.projection import Projection, common_columns, fit_components, fit_scores
from cmbrl.storage.records import under_prefix, with_prefix
from cmbrl.utils.rows import Rows

BUCKETS = 2**22
TOKENS = r"[^\W\u3040-\u30ff\u3400-\u9fff]+|\S"
"""Words, punctuation marks, and single characters of Chinese and Japanese, which have no spaces."""


def word_counts(texts: Sequence[str]) -> csr_array:
    """Count words and pairs of words. They are hashed, so a model stores none of the texts."""
    from sklearn.feature_extraction.text import HashingVectorizer

    settings = {"ngram_range": (1, 2), "alternate_sign": False, "norm": None}
    return csr_array(
        HashingVectorizer(n_features=BUCKETS, token_pattern=TOKENS, **settings).transform(texts)
    )


def _tf_idf(counts: csr_array, buckets: Tensor, idf: Tensor) -> csr_array:
    matrix = counts[:, buckets.numpy()]
    matrix.data = (1 + np.log(matrix.data)) * idf.numpy()[matrix.indices]
    lengths = np.sqrt((matrix * matrix).sum(axis=1))
    matrix.data /= np.repeat(lengths, np.diff(matrix.indptr))
    return matrix


@dataclass(frozen=True)
class TextFeatures:
    buckets: Tensor
    """The hashes of the words that training saw in two texts or more."""
    idf: Tensor
    words: Projection
    meaning: Projection | None
    """None without a sentence encoder. The topics then come from the words."""
    topics: Projection

    @classmethod
    def fit(
        cls, texts: Sequence[str], vectors: Array | None, labels: Rows, seed: int
    ) -> tuple[Self, Array]:
        """Return the features, and their cross-fitted values for these texts."""
        counts = word_counts(texts)
        common, documents = common_columns(counts)
        buckets, idf = torch.tensor(common), torch.tensor(1 + np.log(len(texts) / documents))
        matrix = _tf_idf(counts, buckets, idf)
        words, scores = fit_scores(matrix, labels, seed)
        meaning, values = None, [scores]
        if vectors is not None:
            meaning, scores = fit_scores(vectors, labels, seed)
            matrix = vectors
            values.append(scores)
        topics = fit_components(matrix, seed)
        return cls(buckets, idf, words, meaning, topics), np.hstack([*values, topics(matrix)])

    def __call__(self, texts: Sequence[str], vectors: Array | None) -> Array:
        matrix = _tf_idf(word_counts(texts), self.buckets, self.idf)
        if self.meaning is None:
            return np.hstack([self.words(matrix), self.topics(matrix)])
        return np.hstack([self.words(matrix), self.meaning(vectors), self.topics(vectors)])

    def _projections(self) -> dict[str, Projection]:
        parts = {"words": self.words, "meaning": self.meaning, "topic": self.topics}
        return {stem: part for stem, part in parts.items() if part is not None}

    @property
    def names(self) -> list[str]:
        return [name for stem, part in self._projections().items() for name in part.names(stem)]

    def tensors(self) -> dict[str, Tensor]:
        tensors = {"buckets": self.buckets, "idf": self.idf}
        for stem, part in self._projections().items():
            tensors |= with_prefix(stem, vars(part))
        return tensors

    @classmethod
    def from_tensors(cls, stored: Mapping[str, Tensor]) -> Self:
        def part(stem: str) -> Projection:
            return Projection.from_tensors(under_prefix(stem, stored))

        meaning = part("meaning") if "meaning.weights" in stored else None
        return cls(stored["buckets"], stored["idf"], part("words"), meaning, part("topic"))
