"""Progress bars for long steps. The library is silent until a caller turns them on."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

_shown: ContextVar[bool] = ContextVar("cmbrl_progress", default=False)


@contextmanager
def show_progress(shown: bool = True) -> Iterator[None]:
    token = _shown.set(shown)
    try:
        yield
    finally:
        _shown.reset(token)


def progress(items: Iterable[T], label: str, unit: str = "step") -> Iterable[T]:
    """Yield the items, with a bar once they have taken a second."""
    interval = 0.2 if sys.stderr.isatty() else 10.0  # A log file keeps every refresh.
    return tqdm(items, label, unit=unit, disable=not _shown.get(), mininterval=interval, delay=1)
