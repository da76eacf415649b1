"""The steps of long work, shown or cancelled. The library is silent until a caller asks."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")

_shown: ContextVar[bool] = ContextVar("cmbrl_progress", default=False)
_cancelled: ContextVar[Event | None] = ContextVar("cmbrl_cancelled", default=None)


@contextmanager
def show_progress(shown: bool = True) -> Iterator[None]:
    token = _shown.set(shown)
    try:
        yield
    finally:
        _shown.reset(token)


@contextmanager
def run_in_background(work: Callable[[], T]) -> Iterator[Future[T]]:
    """Work silently in another thread. Once the block is left, that stops at its next step."""
    left = Event()
    with ThreadPoolExecutor(1, initializer=_cancelled.set, initargs=(left,)) as pool:
        try:
            yield pool.submit(work)
        finally:
            left.set()


def map_in_threads(work: Callable[[T], R], items: Sequence[T], label: str, unit: str) -> list[R]:
    """Work on the items in a thread for each core. That pays where the work frees Python's lock."""
    from joblib import cpu_count

    pool = ThreadPoolExecutor(cpu_count())
    try:
        futures = [pool.submit(work, item) for item in items]
        return [future.result() for future in progress(futures, label, unit)]
    finally:
        pool.shutdown(cancel_futures=True)


def progress(items: Iterable[T], label: str, unit: str = "step") -> Iterator[T]:
    """Yield the items, with a bar once they have taken a second."""
    interval = 0.2 if sys.stderr.isatty() else 10.0  # A log file keeps every refresh.
    hidden, cancelled = not _shown.get(), _cancelled.get()
    for item in tqdm(items, label, unit=unit, disable=hidden, mininterval=interval, delay=1):
        if cancelled is not None and cancelled.is_set():
            raise CancelledError
        yield item
