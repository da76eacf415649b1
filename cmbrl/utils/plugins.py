"""Import a learner, objective or backbone that the user names as `package.module:Name`."""

import os
import re
import sys
from functools import reduce
from importlib import import_module
from typing import Any, NewType

from cmbrl.errors import InputError

ImportPath = NewType("ImportPath", str)

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"


def is_import_path(name: str) -> bool:
    return re.fullmatch(f"{_DOTTED}:{_DOTTED}", name) is not None


def import_path_of(value: object) -> ImportPath:
    """Name a class, or an object's class."""
    kind = value if isinstance(value, type) else type(value)
    return ImportPath(f"{kind.__module__}:{kind.__name__}")


def search_working_directory() -> None:
    """Let modules in the working directory be imported, after the installed ones."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_object(path: str) -> Any:
    """Import what the user named. Never call this on a name that was read from a stored model."""
    module, _, name = path.partition(":")
    search_working_directory()
    try:
        return reduce(getattr, name.split("."), import_module(module))
    except Exception as error:
        raise InputError(f"Cannot import {path!r}: {one_line(error)}.") from None


def one_line(error: BaseException) -> str:
    """Shorten an error from other people's code to fit in a message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(". :")
