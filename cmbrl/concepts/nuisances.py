"""Measure the concepts that the user names as nuisances. The one remedy then removes them."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from cmbrl.concepts import properties
from cmbrl.concepts.phrases import PhraseModel, phrase_model_name
from cmbrl.concepts.scores import length, similarities
from cmbrl.errors import InputError, listing
from cmbrl.inputs.arrays import ArrayReader
from cmbrl.inputs.dataset import Array, Dataset, ImageFiles
from cmbrl.inputs.prepare import SplitData
from cmbrl.inputs.reader import Reader
from cmbrl.inputs.splits import domain_names
from cmbrl.inputs.tables.reader import TableReader, column_texts
from cmbrl.inputs.text.words import pattern_of, without
from cmbrl.io.cells import Names
from cmbrl.params.concepts import (
    IMAGE_PROPERTIES,
    Concept,
    Named,
    Property,
    Words,
    named_words,
    parse_concepts,
)
from cmbrl.params.schema import Params
from cmbrl.utils.runtime import numpy_generator

SAMPLED_IMAGES = 500
"""A second network scores only so many. The probe spreads that to the others."""
NO_WORD = "(none)"


def check_concepts(dataset: Dataset, params: Params) -> None:
    """Refuse a concept that cannot apply to this data, before any input is read."""
    own_phrases = [Concept(phrase) for phrase in params.evaluation.phrases]
    for concept in [*parse_concepts(params.data.nuisance), *own_phrases]:
        if reason := _obstacle(concept, dataset, params):
            raise InputError(f"{concept} cannot be used: {reason}.")
    names = [*map(str, pd.unique(dataset.y)), *map(str, dict(params.data.class_names).values())]
    labels = {_plain(name) for name in [*names, params.data.target or ""]}
    for concept in parse_concepts(params.data.nuisance):
        if isinstance(concept, Concept) and (
            same := labels & {*map(_plain, concept.phrases)} - {""}
        ):
            raise InputError(
                f"{concept} repeats the label {listing(sorted(same))}, so removing it would leave "
                "nothing to predict from. Name what goes with the label by accident."
            )


def _obstacle(concept: Named, dataset: Dataset, params: Params) -> str | None:
    are_files, are_texts = isinstance(dataset.x, ImageFiles), bool(params.data.text)
    are_pixels = isinstance(dataset.x, np.ndarray) and dataset.x.ndim > 2
    match concept:
        case Property("domain"):
            return "the data has no domains" if dataset.domain is None else None
        case Words() | Property("length") if are_files or not are_texts:
            return "it is about text, and the data has none. data.text names the columns of text"
        case Words() | Property("length"):
            return None
        case Property("size" | "shape") if not are_files:
            return "it is a property of image files, and the data are none"
        case Property():
            return None if are_files or are_pixels else "the data are not images"
    if are_files:
        if phrase_model_name(params) is None:
            return "no model reads phrases here. Set images.phrase_model to a SigLIP model"
    elif not are_texts:
        return "phrases describe image files or text, and the data are neither"
    elif params.data.text_backbone.strip().lower() == "none":
        return "no model reads phrases, since data.text_backbone is none. Name words instead"
    return None


def _plain(text: str) -> str:
    """Keep the words that say what a phrase is about: "a photo of a Dog" is "dog"."""
    words = re.findall(r"[^\W_]+", text.casefold())
    return " ".join(word for word in words if word not in ("a", "an", "the", "photo", "of"))


def measured_columns(data: SplitData) -> pd.DataFrame:
    """Measure the named words and properties in every row. No network is needed for them."""
    columns: dict[str, Array] = {}
    params = data.setup.params
    concepts = parse_concepts(params.data.nuisance)
    names_one = any(Property(name) in concepts for name in IMAGE_PROPERTIES)
    measured = _image_properties(data) if names_one else {}
    for concept in concepts:
        match concept:
            case Words(words):
                columns[str(concept)] = _first_used(words, joined_texts(data.dataset, params))
            case Property("domain"):
                columns[str(concept)] = domain_names(data.dataset).astype(object)
            case Property("length"):
                columns[str(concept)] = length(joined_texts(data.dataset, params))[:, 0]
            case Property(name):
                columns |= _main_axes(str(concept), measured[name], data.training.origin.numpy())
    return pd.DataFrame({name: pd.Series(own, dtype=own.dtype) for name, own in columns.items()})


def phrase_columns(data: SplitData, reader: Reader) -> pd.DataFrame:
    """Score every row against the named phrases, or a sample if that takes a second network.

    One phrase gives its score, and two give the second's less the first's. More give the one that
    fits a row best.
    """
    params = data.setup.params
    concepts = [own for own in parse_concepts(params.data.nuisance) if isinstance(own, Concept)]
    if not (phrases := list(dict.fromkeys(own for c in concepts for own in c.phrases))):
        return pd.DataFrame()
    scores = pd.DataFrame(np.nan, range(len(data.dataset.y)), phrases)
    if isinstance(reader, TableReader):
        texts = without(named_words(params.data.nuisance), joined_texts(data.dataset, params))
        scores[:] = similarities(reader.text, texts, phrases, params.device)
    else:
        model, rows = PhraseModel.beside(reader, params), scores.index.to_numpy()
        assert model is not None
        if model.backbone is None:
            rng = numpy_generator(params.seed, "phrases")
            rows = rng.permutation(data.training.origin.numpy())[:SAMPLED_IMAGES]
        scores.iloc[rows] = model.scores(reader.pictures(data.dataset.x[rows]) or [], phrases)

    columns = {}
    for concept in concepts:
        own = scores[list(concept.phrases)]
        if len(concept.phrases) > 2:
            typical = own.iloc[data.training.origin.numpy()].mean()
            columns[str(concept)] = (own - typical).dropna().idxmax(axis=1).astype(object)
        else:
            columns[str(concept)] = own.iloc[:, -1] - own.iloc[:, :-1].sum(axis=1)
    return pd.DataFrame(columns, scores.index)


def labelled_concepts(given: pd.DataFrame, params: Params) -> dict[str, str]:
    """Pair each concept with the column that labels it in some rows, if there is one.

    That column is named as the concept's one phrase, or its values are the alternatives.
    """
    pairs = {}
    for concept in parse_concepts(params.data.nuisance):
        if isinstance(concept, Concept):
            phrases = {phrase.casefold() for phrase in concept.phrases}
            for name, cells in given.items():
                values = {str(cell).strip().casefold() for cell in cells.dropna().unique()}
                if {str(name).casefold()} == phrases or (len(values) > 1 and values <= phrases):
                    pairs[str(name)] = str(concept)
    return pairs


def joined_texts(dataset: Dataset, params: Params) -> list[str]:
    """Join each row's columns of text."""
    table = pd.DataFrame(dataset.x).rename(columns=str)
    names = map(Names("column", table.columns).find, params.data.text)
    return list(map("\n".join, zip(*(column_texts(table[name]) for name in names), strict=True)))


def _first_used(words: Sequence[str], texts: Sequence[str]) -> Array:
    """Say which of the words each text uses first."""
    matches = map(pattern_of(words).search, texts)
    return np.array([match[0].casefold() if match else NO_WORD for match in matches], dtype=object)


def _image_properties(data: SplitData) -> dict[str, Array]:
    if isinstance(data.reader, ArrayReader):
        pixels = data.reader.read(data.dataset.x, "cpu").values
        return properties.of_pixels(pixels.reshape(-1, *data.reader.image_shape or []))
    return properties.of_files(data.reader.pictures(data.dataset.x) or [])


def _main_axes(name: str, values: Array, training: Array) -> dict[str, Array]:
    """Make a column for each direction in which a property varies much: two at most, for a hue."""
    values = values - values[training].mean(0)
    _, spread, axes = np.linalg.svd(values[training], full_matrices=False)
    axes = axes * np.sign(axes[:, :1] + 1e-9)  # So more of a property stays more.
    kept = values @ axes[spread >= spread[0] / 4][:2].T
    names = name, f"{name} (second axis)"
    return dict(zip(names, kept.T.astype(float).round(6), strict=False))
