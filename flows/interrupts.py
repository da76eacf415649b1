"""Make sure that Ctrl-C, or a cancel from Prefect, stops the work."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

REPEAT_SECONDS = 0.2


def _interrupting_signals() -> list[int]:
    """Those that raise `KeyboardInterrupt` now."""
    numbers = sorted(signal.valid_signals())
    return [number for number in numbers if signal.getsignal(number) is signal.default_int_handler]


def _signal_behind(error: BaseException | None) -> int | None:
    """Find a signal that raises this error again. Prefect's `TerminationSignal` names its own."""
    if isinstance(error, KeyboardInterrupt):
        return next(iter(_interrupting_signals()), None)
    return None if isinstance(error, Exception) else getattr(error, "signal", None)


@contextmanager
def lost_interrupts_repeated() -> Iterator[None]:
    """Send a signal again if Python dropped the exception that it raised.

    A signal that comes during a garbage collection is handled in the next finaliser or callback of
    a weak reference, and no exception can leave those. Only this hook of Python's learns of it.
    """
    usual = sys.unraisablehook

    def repeat(dropped: "sys.UnraisableHookArgs") -> None:
        if number := _signal_behind(dropped.exc_value):
            arguments = threading.main_thread().ident, number
            threading.Timer(REPEAT_SECONDS, signal.pthread_kill, arguments).start()
        else:
            usual(dropped)

    sys.unraisablehook = repeat
    try:
        yield
    finally:
        sys.unraisablehook = usual
