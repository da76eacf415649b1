"""Measure concepts in some rows. Each source of concepts is a function that gives `Scored`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.reader import Field
from cmbrl.inputs.text.reader import TextColumns
from cmbrl.inputs.text.words import WORD
from cmbrl.inputs.wide import common_columns, people_of
from cmbrl.params.concepts import Concept, Property, Words
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import resolve_device

MAX_WORDS = 2_000
MAX_VALUES = 30
KNOTS = (0.1, 0.5, 0.9)


@dataclass(frozen=True)
class Scored:
    """A concept, and how much of it each row has."""

    name: str
    kind: str
    """attribute, column, domain, phrase, property or word."""
    nuisance: str
    """The text that removes it."""
    values: Array
    """(rows, columns). Further columns let its effect curve, or stand for a category's values."""
    is_ordered: bool = True
    """Whether the first column says how much of it there is, as it cannot for a category."""


def columns(x: Array, fields: Sequence[Field]) -> list[Scored]:
    """Make a concept of each of the user's columns, from their scaled values."""
    found = []
    for field in fields:
        values, is_ordered = x[:, field.columns], field.kind != "category"
        values = _with_hinges(values) if is_ordered else values
        found.append(Scored(field.name, "column", field.name, values, is_ordered))
    return found


def category(name: str, kind: str, nuisance: str, codes: Array) -> list[Scored]:
    """Make a concept with an indicator for each of the commonest values, unless it is constant."""
    sizes = np.bincount(codes)
    largest = np.argsort(-sizes, kind="stable")[: min(np.count_nonzero(sizes) - 1, MAX_VALUES)]
    values = (codes[:, None] == largest).astype(np.float32)
    return [Scored(name, kind, nuisance, values, False)] * bool(values.size)


def domain(u: Array) -> list[Scored]:
    return category("domain", "domain", str(Property("domain")), u)


def properties(measured: Mapping[str, Array]) -> list[Scored]:
    """Make concepts of measured properties. A colour has no order."""
    found = []
    for name, values in measured.items():
        is_ordered = name != "colour"
        values = _with_hinges(values) if is_ordered else values
        found.append(Scored(name, "property", str(Property(name)), values, is_ordered))
    return found


def phrases(names: Sequence[str], scores: Array) -> list[Scored]:
    """Make concepts of phrases, whose scores are the columns."""
    pairs = zip(names, scores.T, strict=True)
    return [Scored(name, "phrase", str(Concept(name)), own[:, None]) for name, own in pairs]


def similarities(
    reader: TextColumns, texts: Sequence[str], phrases: Sequence[str], device: str
) -> Array:
    """Give each text's cosine with each phrase, by the sentence encoder."""
    assert reader.encoder is not None
    embed = partial(reader.encoder.embed, device=resolve_device(device))
    return (embed(texts) @ embed(phrases).T).numpy()


def words(texts: Sequence[str], rows: Rows) -> list[Scored]:
    """Make concepts of the commonest words and pairs of words, of those that five people use."""
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(token_pattern=WORD, ngram_range=(1, 2), binary=True, dtype=np.float32)
    try:
        used = csr_array(counter.fit_transform(texts))
    except ValueError:  # The texts hold no word.
        return []
    common = common_columns(used, people_of(used, rows), MAX_WORDS)
    pairs = zip(counter.get_feature_names_out()[common], used[:, common].T.toarray(), strict=True)
    return [Scored(word, "word", str(Words(word)), own[:, None]) for word, own in pairs]


def length(texts: Sequence[str]) -> Array:
    """Measure the property `length`, as the logarithm of a text's characters."""
    return np.log1p([[len(text)] for text in texts])


def _with_hinges(values: Array) -> Array:
    """Append a linear spline of the first column, so that a curved effect counts as its own."""
    first = values[:, :1]
    knots = np.unique(np.quantile(first, KNOTS))
    inner = knots[(knots > first.min()) & (knots < first.max())]
    return np.hstack([values, np.maximum(first - inner, 0)]).astype(np.float32)
