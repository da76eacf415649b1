"""Run cells in this process or on a Dask cluster, and yield each as it ends."""

import gc
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, Failed

from cmbrl.errors import InputError
from cmbrl.flows.environment import HOST
from cmbrl.flows.prefect import RunOnce, run_as_flow
from cmbrl.flows.sharing import message_of, shared_message_of
from cmbrl.flows.sweep.cell import Cell, compute
from cmbrl.utils.progress import show_progress

CONNECT_SECONDS = 10
DASK_SETTINGS = {
    # By default a cluster gives up a worker for good if it is restarting 15 s after it died.
    "distributed.deploy.lost-worker-timeout": "1 day",
    # With it, each tensor's memory goes back to the system at once, which halves training's speed.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    "distributed.worker.daemon": False,  # Fine-tuning starts processes that load its images.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}
DIED = "Each worker that ran this cell died. Did it run out of memory?"

_one_cell = threading.Lock()
"""torch's thread count is the whole process's, so two cells in one would disturb each other."""


class Ending(NamedTuple):
    """How a cell ended."""

    error: str = ""
    """Empty if the cell finished."""
    shared_error: str = ""
    """What Prefect and MLflow may be told of it."""
    flow_run: str | None = None


def attempt(cell: Cell, prefect_url: str | None) -> Ending:
    """Run the cell as a flow of its own. A failure is returned, and not raised."""
    work = RunOnce(lambda: compute(cell))
    try:
        with _one_cell, show_progress(False):
            run_as_flow(prefect_url, "cell", cell.name, work)
    except Exception as error:
        return Ending(message_of(error), shared_message_of(error), work.flow_run)
    finally:
        gc.collect(1)  # A cell's tests hold its rows in reference cycles.
        torch.cuda.empty_cache()  # Other workers may share the GPU.
    return Ending(flow_run=work.flow_run)


@task(name="cell", task_run_name="{name}", cache_policy=NO_CACHE, persist_result=False)
def _attempt_as_task(name: str, cell: Cell, prefect_url: str) -> Any:
    """The task that carries a cell to a worker, and makes its flow a subflow of the sweep."""
    ending = attempt(cell, prefect_url)
    return (Failed if ending.error else Completed)(data=ending, message=ending.shared_error)


@contextmanager
def dask_client(workers: int, scheduler: str | None) -> Iterator[Any]:
    """Connect to the scheduler, or start local workers. None if the cells are to run here."""
    if scheduler is None and workers == 1:
        yield None
        return
    import dask.config
    from distributed import LocalCluster
    from prefect_dask.client import PrefectDaskClient

    with ExitStack() as stack:
        stack.enter_context(dask.config.set(DASK_SETTINGS))
        if scheduler is None:
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host=HOST,
                dashboard_address=f"{HOST}:0",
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
            threads = max((os.cpu_count() or 1) // workers, 1)
            client.run(lambda: torch.set_num_threads(threads))
        yield client


def endings(
    cells: Sequence[Cell], client: Any, prefect_url: str | None
) -> Iterator[tuple[Cell, Ending]]:
    """Run the cells. One fails for its worker's death only if that also happens when it is alone.

    Dask blames a death on every task that it had given to that worker.
    """
    if client is None:
        yield from ((cell, attempt(cell, prefect_url)) for cell in cells)
        return
    if not client.nthreads():
        print("The scheduler has no worker yet. Waiting for one...", flush=True)
        client.wait_for_workers(1)
    resources = {"GPU": 1} if _count_workers(client, {"GPU": 1}) else {}
    blamed = []
    for cell, ending in _on_dask(cells, client, prefect_url, resources):
        if ending.error == DIED:
            blamed.append(cell)
        else:
            yield cell, ending
    for cell in blamed:
        yield from _on_dask([cell], client, prefect_url, resources)


def _count_workers(client: Any, resources: dict[str, int]) -> int:
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    return sum(resources.keys() <= worker["resources"].keys() for worker in workers)


def _on_dask(
    cells: Sequence[Cell], client: Any, prefect_url: str | None, resources: dict[str, int]
) -> Iterator[tuple[Cell, Ending]]:
    """Keep one cell in Dask for each worker, so that few wait on a worker that dies."""
    from distributed import KilledWorker, as_completed

    waiting = deque((cell, prefect_url) for cell in cells)
    submitted: dict[Any, tuple[Cell, str | None]] = {}
    running = as_completed(loop=client.loop)

    def submit_more() -> None:
        while waiting and len(submitted) < max(_count_workers(client, resources), 1):
            cell, url = waiting.popleft()
            call = (_attempt_as_task, cell.name, cell, url) if url else (attempt, cell, None)
            running.add(future := client.submit(*call, resources=resources, pure=False))
            submitted[future] = cell, url

    submit_more()
    for future in running:
        cell, url = submitted.pop(future)
        try:
            ending = future.result().result(raise_on_failure=False) if url else future.result()
        except KilledWorker:
            ending = Ending(DIED, DIED)
        except Exception as error:
            if client.status != "running":
                raise InputError("The Dask scheduler has gone. The same command resumes.") from None
            if url:  # It was Prefect that failed, since `attempt` raises nothing.
                waiting.appendleft((cell, None))
            ending = None if url else Ending(message_of(error), shared_message_of(error))
        submit_more()  # The workers go on while the caller logs this cell.
        if ending is not None:
            yield cell, ending
