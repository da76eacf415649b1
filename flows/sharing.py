"""What Prefect and MLflow may be told: no value of the data, and no folder of this machine.

They show Markdown, in which a user's names must stay text.
"""

import html
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cmbrl.errors import InputError, TrainingError

WITHHELD = "The error may quote the data or name a file, so it is shown only locally."
TOO_FEW = "Some scores are of so few people that they would give them away, so they stay local."
_READING = "This was raised while the data was read."


@contextmanager
def reading_data() -> Iterator[None]:
    """Mark the errors of this block as private. Later steps see only numbers."""
    try:
        yield
    except Exception as error:
        error.add_note(_READING)
        raise


def message_of(error: BaseException) -> str:
    is_ours = isinstance(error, InputError | TrainingError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


def shared_message_of(error: BaseException) -> str:
    """Give an error's message, unless it may quote the data or name a file."""
    is_private = (
        _READING in getattr(error, "__notes__", ())
        or isinstance(error, OSError)
        or re.search(r"[/\\]\w", str(error))
    )
    return WITHHELD if is_private else message_of(error)


def file_names_only(value: Any) -> Any:
    """Cut the folders off the paths in a grid's value or assignment.

    >>> file_names_only("images.backbone=/home/ann/small.safetensors,none")
    'images.backbone=small.safetensors,none'
    """
    if isinstance(value, tuple | list):
        return tuple(map(file_names_only, value))
    return re.sub(r"[^=,]*[/\\](?=[^,])", "", value) if isinstance(value, str) else value


def one_line(name: str) -> str:
    return "".join(character if character.isprintable() else " " for character in name)


def markdown_text(text: str) -> str:
    return html.escape(re.sub(r"([\\`*_\[\]|~$!:@])", r"\\\1", one_line(text)), quote=False)
