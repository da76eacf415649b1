"""The concepts that a user names as nuisances, and how they are written as text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from cmbrl.errors import InputError, unknown_name

IMAGE_PROPERTIES = ("colour", "saturation", "brightness", "contrast", "sharpness", "size", "shape")
"""A text has a `length`, and every row a `domain`."""


@dataclass(frozen=True, init=False)
class Concept:
    """A nuisance that is described in words, for images or text. It needs no labels.

    Parameters
    ----------
    *phrases : str
        One phrase, such as "a ruler", or alternatives, such as "a woman" and "a man". For images,
        each completes the sentence "a photo of ...".

    Examples
    --------
    >>> print(Concept("a woman", "a man"))
    concept:a woman|a man
    """

    phrases: tuple[str, ...]

    def __init__(self, *phrases: str) -> None:
        object.__setattr__(self, "phrases", _checked("Concept", phrases, "|"))

    def __str__(self) -> str:
        return "concept:" + "|".join(self.phrases)


@dataclass(frozen=True, init=False)
class Words:
    """A nuisance that is the use of some words in a text. They are also hidden from the model.

    Parameters
    ----------
    *words : str
        Whole words, or phrases of several, in any letter case.

    Examples
    --------
    >>> print(Words("he", "she"))
    words:he,she
    """

    words: tuple[str, ...]

    def __init__(self, *words: str) -> None:
        object.__setattr__(self, "words", _checked("Words", words, ","))

    def __str__(self) -> str:
        return "words:" + ",".join(self.words)


@dataclass(frozen=True)
class Property:
    """A nuisance that is measured, such as an image's colour."""

    name: str

    def __str__(self) -> str:
        return f"property:{self.name}"


Named = Concept | Words | Property


def is_concept(text: object) -> bool:
    """Whether a nuisance's name is the text of a concept, and not that of a column or latent."""
    return bool(re.match(r"\s*(concept|words|property)\s*:", str(text), re.IGNORECASE))


def parse_concepts(names: Iterable[str]) -> list[Named]:
    """Read the concepts among the names in data.nuisance."""
    return list(dict.fromkeys(_parsed(name) for name in names if is_concept(name)))


def named_words(names: Iterable[str]) -> list[str]:
    """List the words of all the `Words` among the names in data.nuisance."""
    return [word for own in parse_concepts(names) if isinstance(own, Words) for word in own.words]


def _parsed(text: str) -> Named:
    kind, _, rest = text.partition(":")
    match kind.strip().lower():
        case "concept":
            return Concept(*rest.split("|"))
        case "words":
            return Words(*rest.split(","))
    name, known = (
        rest.strip().lower().replace("color", "colour"),
        (*IMAGE_PROPERTIES, "length", "domain"),
    )
    if name not in known:
        raise unknown_name("property", name, known)
    return Property(name)


def _checked(kind: str, texts: tuple[str, ...], separator: str) -> tuple[str, ...]:
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{kind} takes each text as an argument, as in {kind}('one', 'other').")
    texts = tuple(" ".join(text.split()) for text in texts)
    if not texts or not all(re.search(r"\w", text) for text in texts):
        raise InputError(f"{kind}{texts!r} is empty, or has a part without any word.")
    if any(separator in text for text in texts):
        raise InputError(f"A part of {kind}{texts!r} holds {separator!r}. Give each on its own.")
    if len({text.casefold() for text in texts}) < len(texts):
        raise InputError(f"{kind}{texts!r} has the same text twice.")
    return texts
