"""Stop a sweep when Prefect says so, and leave none of its runs "Running" there once it stops."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID

from cmbrl.flows.watching import prefect_client

POLL_SECONDS, RECORDING_SECONDS = 2, 2
CANCELLED = ("CANCELLING", "CANCELLED")
UNFINISHED = ("SCHEDULED", "PENDING", "RUNNING", "CANCELLING", "CRASHED")


def _cells(client: Any, sweep: str, states: tuple[str, ...]) -> list[Any]:
    from prefect.client.schemas.filters import FlowRunFilter

    wanted = {"parent_flow_run_id": {"any_": [sweep]}, "state": {"type": {"any_": states}}}
    return list(client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(wanted)))


@contextmanager
def stopping_on_cancel(url: str, sweep: str, served: bool) -> Iterator[None]:
    """Interrupt the main thread, as Ctrl-C does, once the sweep or one of its cells is cancelled.

    Prefect itself stops only a run that it started, which is a served sweep.
    """
    done = threading.Event()

    def watch() -> None:
        with suppress(Exception), prefect_client(url) as client:
            while not done.wait(POLL_SECONDS):
                with suppress(Exception):  # The server may be down for a while.
                    own = client.read_flow_run(UUID(sweep)).state_type in CANCELLED
                    if (
                        not served if own else _cells(client, sweep, CANCELLED)
                    ) and not done.is_set():
                        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
                        return

    # A job in a shell's background ignores SIGINT, so another signal stands for it.
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        signal.signal(signal.SIGUSR1, before)


def mark_cancelled(url: str, sweep: str) -> None:
    """Prefect would show an interrupted run as crashed, and one on a stopped worker as running."""
    from prefect.client.schemas.filters import TaskRunFilter
    from prefect.states import Cancelled

    message = "The sweep was stopped. The same command resumes it."
    with suppress(Exception), prefect_client(url) as client:
        runs = [UUID(sweep), *(run.id for run in _cells(client, sweep, (*UNFINISHED, "CANCELLED")))]
        for run in runs:
            client.set_flow_run_state(run, Cancelled(message=message), force=True)
        time.sleep(RECORDING_SECONDS)  # The server records tasks in batches.
        wanted = {"flow_run_id": {"any_": runs}, "state": {"type": {"any_": UNFINISHED}}}
        for task in client.read_task_runs(task_run_filter=TaskRunFilter.model_validate(wanted)):
            client.set_task_run_state(task.id, Cancelled(message=message), force=True)
