"""Run cells in this process or on a Dask cluster, and yield each as it ends."""

import gc
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from cmbrl.errors import InputError, TrainingError
from cmbrl.flows import servers
from cmbrl.flows.garbage import collect_seldom
from cmbrl.flows.sweep.cell import Cell
from cmbrl.flows.sweep.computing import compute
from cmbrl.flows.watching import Watcher, as_flow, named_task
from cmbrl.flows.withholding import WITHHELD, may_quote_data
from cmbrl.utils.progress import show_progress

CONNECT_SECONDS = 10
LOCAL_DASK = {
    # With it, each tensor's memory goes back to the system at once, which halves training's speed.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    "distributed.worker.daemon": False,  # Fine-tuning starts processes that load its images.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}

_one_cell = threading.Lock()
"""torch's thread count is the whole process's, so two cells in one would disturb each other."""


class Ending(NamedTuple):
    error: str = ""
    """Empty if the cell finished."""
    flow_run: str | None = None
    withheld: bool = False
    """Whether the error may quote the data, and must not reach Prefect or MLflow."""

    @property
    def shared_error(self) -> str:
        return WITHHELD if self.withheld else self.error


def attempt(cell: Cell, prefect_url: str | None) -> Ending:
    """Run the cell as a flow of its own. A failure is an answer, not an exception."""
    flow_run = None

    def work(watcher: Watcher) -> None:
        nonlocal flow_run
        flow_run = watcher.run_id
        compute(cell, watcher)

    try:
        with _one_cell, show_progress(False):
            as_flow(prefect_url, "cell", cell.name, work)
    except Exception as error:
        plain = isinstance(error, InputError | TrainingError)
        message = str(error) if plain else f"{type(error).__name__}: {error}"
        return Ending(message, flow_run, may_quote_data(error))
    finally:
        gc.collect(1)  # A cell's tests hold its rows in reference cycles.
        torch.cuda.empty_cache()  # Other workers may share the GPU.
    return Ending("", flow_run)


class CellFailed(Exception):
    """Fails the task that carried a cell to a worker, which Prefect would show as completed."""

    ending: Ending


def _attempt_as_task(cell: Cell, prefect_url: str | None) -> Ending:
    if (ending := attempt(cell, prefect_url)).error:
        failure = CellFailed(ending.shared_error)
        failure.ending = ending
        raise failure
    return ending


def _start_worker(threads: int) -> None:
    """A local worker imports what it needs while the Prefect server starts."""
    import prefect.flow_engine  # noqa: F401

    torch.set_num_threads(threads)
    gc.freeze()


@contextmanager
def dask_client(workers: int, scheduler: str | None) -> Iterator[Any]:
    """None if the cells are to run in this process."""
    if scheduler is None and workers == 1:
        yield None
        return
    import dask.config
    from distributed import LocalCluster
    from prefect_dask.client import PrefectDaskClient

    with ExitStack() as stack:
        if scheduler is None:
            stack.enter_context(dask.config.set(LOCAL_DASK))
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host=servers.HOST,
                dashboard_address=f"{servers.HOST}:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,
                silence_logs="CRITICAL",
            )
            stack.enter_context(cluster)
        try:
            client = PrefectDaskClient(
                scheduler or cluster, timeout=CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {scheduler} ({error}).") from None
        stack.enter_context(client)
        if scheduler is None:
            client.run(collect_seldom)
            client.run(_start_worker, max((os.cpu_count() or 1) // workers, 1))
        yield client


def endings(
    cells: Sequence[Cell], client: Any, prefect_url: str | None
) -> Iterator[tuple[Cell, Ending]]:
    if client is None:
        yield from ((cell, attempt(cell, prefect_url)) for cell in cells)
        return
    from distributed import KilledWorker, as_completed

    if not client.nthreads():
        print("The scheduler has no worker yet. Waiting for one...", flush=True)
        client.wait_for_workers(1)
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    resources = {"GPU": 1} if any("GPU" in worker["resources"] for worker in workers) else None
    submitted: dict[Any, tuple[int, bool]] = {}
    running = as_completed(loop=client.loop)

    def submit(number: int, url: str | None) -> None:
        work = named_task(_attempt_as_task, "cell", cells[number].name) if url else attempt
        options = {"resources": resources, "priority": -number, "pure": False}
        future = client.submit(work, cells[number], url, **options)
        submitted[future] = number, url is not None
        running.add(future)

    for number in range(len(cells)):
        submit(number, prefect_url)
    for future in running:
        number, watched = submitted.pop(future)
        try:
            ending = future.result()
        except CellFailed as failure:
            ending = failure.ending
        except KilledWorker:
            ending = Ending("Each worker that ran this cell died. Did it run out of memory?")
        except Exception as error:
            if watched and client.status == "running":
                submit(number, None)  # It was Prefect that failed: `attempt` raises nothing.
                continue
            ending = Ending(f"Dask lost this cell: {error!r}")
        yield cells[number], ending
