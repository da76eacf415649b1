"""The errors whose message is meant for the user, who sees no traceback for them."""

from collections.abc import Iterable
from difflib import get_close_matches

NAMES_LISTED = 30


class InputError(ValueError):
    """Raised when data, a parameter or a file cannot be used. The message names the cause.

    Examples
    --------
    >>> from cmbrl import CMBRLClassifier
    >>> try:
    ...     CMBRLClassifier(params={"blanket.level": 2}).fit([[0], [1]], [0, 1])
    ... except InputError as error:
    ...     print(error)
    blanket.level must be a number (above 0 and below 1), not 2.
    """


class TrainingError(RuntimeError):
    """Raised when a loss becomes NaN or infinite. The message names the parameter to change.

    Examples
    --------
    >>> from cmbrl import CMBRLRegressor
    >>> model = CMBRLRegressor("erm", params={"predictor.learning_rate": 1e20})
    >>> try:
    ...     model.fit([[0], [1], [2], [3]] * 5, [0, 1, 2, 3] * 5)
    ... except TrainingError as error:
    ...     "learning_rate" in str(error)
    True
    """


def listing(names: Iterable[object]) -> str:
    """Quote the first few names, and count the rest."""
    quoted = [repr(str(name)) for name in names]
    rest = len(quoted) - NAMES_LISTED
    return ", ".join(quoted[:NAMES_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


def nearest_name(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest name, or nothing."""
    folded = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(name.casefold(), folded, n=1)
    return f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""


def unknown_name(kind: str, name: str, known: Iterable[object]) -> InputError:
    """The error for a misspelt name: it offers the nearest one and lists the real ones."""
    names = [str(candidate) for candidate in known]
    offer = nearest_name(name, names)
    return InputError(f"There is no {kind} {name!r}.{offer} Choose from: {listing(names)}.")
