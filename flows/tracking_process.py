"""Log to MLflow from a process of its own, so that it takes another core than the training.

Importing MLflow and creating its store take seconds. No Ctrl-C reaches that process either, which
within a write could leave the local store locked.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property
from operator import methodcaller
from typing import TYPE_CHECKING, Any, Self, TypeVar

from cmbrl.flows.garbage import module_command
from cmbrl.utils.plugins import search_working_directory

if TYPE_CHECKING:
    from cmbrl.flows.tracking import Tracker

T = TypeVar("T")
Work = Callable[["Tracker"], T]


class Tracking:
    """Runs functions of a `Tracker` in order. They and their results must pickle.

    Results are on disk before they are logged, so a failure costs only a warning. After one,
    nothing more is tried, since each try would wait for its retries.
    """

    def __init__(self) -> None:
        self.working, self._queue = True, ThreadPoolExecutor(1)

    @cached_property
    def _worker(self) -> "Worker":
        return Worker()

    def start(self) -> None:
        """Begin to import MLflow now, and not at the first call."""
        _ = self._worker

    def submit(self, work: Work[T]) -> "Future[T | None]":
        signal.siginterrupt(signal.SIGINT, True)  # Importing Polars makes a wait deaf to Ctrl-C.
        return self._queue.submit(self._attempt, self._worker, work)

    def call(self, work: Work[T]) -> T | None:
        return self.submit(work).result()

    def open_store(self) -> None:
        """Get ready to log meanwhile. An error comes again when something is logged."""
        self._queue.submit(self._worker.call, methodcaller("warm_up"))

    def _attempt(self, worker: "Worker", work: Work[T]) -> T | None:
        result, error = worker.call(work) if self.working else (None, None)
        if error is not None:
            self.working = False
            print(f"warning: The results are saved, but not in MLflow: {error}", file=sys.stderr)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Wait for what is being written. A second Ctrl-C does not."""
        try:
            self._queue.shutdown(cancel_futures=True)
        finally:
            if "_worker" in vars(self):
                self._worker.stop()


class Worker:
    """The process. It ends when its standard input does, so it never outlives this one."""

    def __init__(self) -> None:
        own = {"PYTHONPATH": os.pathsep.join(sys.path), "MLFLOW_ENABLE_ASYNC_LOGGING": "false"}
        self.process: Any = subprocess.Popen(
            module_command(__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | own,
            start_new_session=True,
        )

    def call(self, work: Work[T]) -> tuple[T | None, str | None]:
        """Return the result, or else the reason why there is none."""
        try:
            pickle.dump(work, self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (OSError, EOFError, ValueError):
            return None, "Its process was stopped."

    def stop(self) -> None:
        with suppress(BrokenPipeError), self.process:
            self.process.kill()


def outcome(work: Work[T], tracker: Callable[[], "Tracker"]) -> tuple[T | None, str | None]:
    try:
        return work(tracker()), None
    except Exception as error:
        return None, str(error).strip().partition("\n")[0][:300]


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Whatever is printed must not mix with them.
    search_working_directory()  # A model is logged with the user's modules.
    from cmbrl.flows.tracking import Tracker

    tracker = cache(Tracker)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            pickle.dump(outcome(pickle.load(sys.stdin.buffer), tracker), replies)


if __name__ == "__main__":
    serve()
