"""The features of one column of text: a score from its words, one from its meaning, and topics.

Each score is a cross-fitted linear prediction of the label. The topics are the main directions of
the sentence vectors, identified as latents are. That leaves few enough columns to stand beside
a table's own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.projection import (
    Projected,
    Projection,
    common_columns,
    fit_components,
    fit_scores,
    people_of,
)
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows

if TYPE_CHECKING:
    from scipy.sparse import csr_array

BUCKETS = 2**22
TOKENS = r"[^\W\u3040-\u30ff\u3400-\u9fff]+|\S"
"""Words, punctuation marks, and single characters of Chinese and Japanese, which have no spaces."""


def word_counts(texts: Sequence[str]) -> "csr_array":
    """Count words and pairs of words, by their hashes. Whoever guesses a word can look it up."""
    from scipy.sparse import csr_array
    from sklearn.feature_extraction.text import HashingVectorizer

    settings = {"ngram_range": (1, 2), "alternate_sign": False, "norm": None}
    return csr_array(
        HashingVectorizer(n_features=BUCKETS, token_pattern=TOKENS, **settings).transform(texts)
    )


def _tf_idf(counts: "csr_array", idf: Array) -> "csr_array":
    matrix = counts.copy()
    matrix.data = (1 + np.log(matrix.data)) * idf[matrix.indices]
    lengths = np.sqrt((matrix * matrix).sum(axis=1))
    matrix.data /= np.repeat(lengths, np.diff(matrix.indptr))
    return matrix


@dataclass(frozen=True)
class TextFeatures:
    buckets: Array
    """The hashes of the words that `MIN_PEOPLE` people or more used in training."""
    idf: Array
    words: Projection
    meaning: Projection | None
    """None without a sentence encoder. The topics then come from the words."""
    topics: Projection

    @classmethod
    def fit(
        cls, name: str, texts: Sequence[str], vectors: Array | None, labels: Rows, seed: int
    ) -> tuple[Self, list[Projected]]:
        """Return the features, and their values for these texts, in the order of `names`."""
        counts = word_counts(texts)
        person = people_of(counts, labels)
        buckets = common_columns(counts, person)
        if person.max() + 1 < MIN_PEOPLE or (vectors is None and not len(buckets)):
            raise InputError(
                f"No word of the text column {name!r} is used by {MIN_PEOPLE} people or more "
                "(groups, or else different texts), and a model stores no rarer one. Give more "
                "rows or smaller groups, or leave the column out."
            )
        counts = counts[:, buckets]
        idf = 1 + np.log(len(texts) / np.bincount(counts.indices))
        matrix = _tf_idf(counts, idf)
        words = fit_scores(matrix, labels, seed)
        meaning = None if vectors is None else fit_scores(vectors, labels, seed)
        topics = fit_components(matrix if vectors is None else vectors, labels, person, seed)
        features = cls(
            buckets,
            idf,
            words.projection,
            meaning.projection if meaning else None,
            topics.projection,
        )
        return features, [part for part in (words, meaning, topics) if part]

    def __call__(self, texts: Sequence[str], vectors: Array | None) -> Array:
        matrix = _tf_idf(word_counts(texts)[:, self.buckets], self.idf)
        if self.meaning is None:
            return np.hstack([self.words(matrix), self.topics(matrix)])
        return np.hstack([self.words(matrix), self.meaning(vectors), self.topics(vectors)])

    @property
    def names(self) -> list[str]:
        parts = {"words": self.words, "meaning": self.meaning, "topic": self.topics}
        return [name for stem, part in parts.items() if part for name in part.names(stem)]
