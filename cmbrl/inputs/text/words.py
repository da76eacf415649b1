"""A text's words: their TF-IDF, and how those that the user names are hidden."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.wide import Matrix

BUCKETS = 2**22
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"
_LETTER = rf"[^\W{_UNSPACED}]"
WORD = rf"{_LETTER}+|[{_UNSPACED}]"
"""A word, or one character of Chinese or Japanese, which have no spaces."""
TOKENS = rf"{_LETTER}+|\S"
"""The same, or a punctuation mark."""


def word_counts(texts: Sequence[str], punctuation: bool) -> Matrix:
    """Count words and pairs of words, by their hashes. Whoever guesses a word can look it up."""
    from scipy.sparse import csr_array
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(
        n_features=BUCKETS,
        token_pattern=TOKENS if punctuation else WORD,
        ngram_range=(1, 2),
        alternate_sign=False,
        norm=None,
    )
    return csr_array(vectorizer.transform(texts))


def pattern_of(words: Sequence[str]) -> re.Pattern[str]:
    """Match any of these words or phrases, whole and in any letter case."""
    options = []
    for word in sorted(words, key=len, reverse=True):
        start = f"(?<!{_LETTER})" * bool(re.match(_LETTER, word[0]))
        end = f"(?!{_LETTER})" * bool(re.match(_LETTER, word[-1]))
        options.append(start + r"\W+".join(map(re.escape, word.split())) + end)
    return re.compile("|".join(options), re.IGNORECASE)


def without(words: Sequence[str], texts: Sequence[str]) -> list[str]:
    """Delete words, so that it cannot matter which of them a text has.

    >>> without(["he", "she"], ["She said that he, the chef, left."])
    ['said that , the chef, left.']
    """
    if not words:
        return list(texts)
    pattern = pattern_of(words)
    return [" ".join(pattern.sub(" ", text).split()) for text in texts]


@dataclass(frozen=True)
class Vocabulary:
    """The words that `MIN_PEOPLE` people or more used in training."""

    buckets: Array
    """Their hashes."""
    idf: Array

    def tf_idf(self, counts: Matrix) -> Matrix:
        """Weight the counts of these words sublinearly, and scale each row to length 1."""
        matrix = counts[:, self.buckets]
        matrix.data = (1 + np.log(matrix.data)) * self.idf[matrix.indices]
        lengths = np.sqrt((matrix * matrix).sum(axis=1))
        matrix.data /= np.repeat(lengths, np.diff(matrix.indptr))
        return matrix
