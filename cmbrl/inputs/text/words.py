"""The TF-IDF of a text's words and pairs of words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.wide import common_columns

if TYPE_CHECKING:
    from scipy.sparse import csr_array

BUCKETS = 2**22
TOKENS = r"[^\W\u3040-\u30ff\u3400-\u9fff]+|\S"
"""Words, punctuation marks, and single characters of Chinese and Japanese, which have no spaces."""


def word_counts(texts: Sequence[str]) -> "csr_array":
    """Count words and pairs of words, by their hashes. Whoever guesses a word can look it up."""
    from scipy.sparse import csr_array
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(
        n_features=BUCKETS,
        token_pattern=TOKENS,
        ngram_range=(1, 2),
        alternate_sign=False,
        norm=None,
    )
    return csr_array(vectorizer.transform(texts))


@dataclass(frozen=True)
class Vocabulary:
    """The words that `MIN_PEOPLE` people or more used in training."""

    buckets: Array
    """Their hashes."""
    idf: Array

    @classmethod
    def fit(cls, counts: "csr_array", person: Array) -> Self:
        buckets = common_columns(counts, person)
        return cls(buckets, 1 + np.log(len(person) / np.bincount(counts[:, buckets].indices)))

    def tf_idf(self, counts: "csr_array") -> "csr_array":
        """Weight the counts of these words sublinearly, and scale each row to length 1."""
        matrix = counts[:, self.buckets]
        matrix.data = (1 + np.log(matrix.data)) * self.idf[matrix.indices]
        lengths = np.sqrt((matrix * matrix).sum(axis=1))
        matrix.data /= np.repeat(lengths, np.diff(matrix.indptr))
        return matrix
