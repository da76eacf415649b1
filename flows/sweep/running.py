"""Run a sweep's missing cells, and write its results."""

import gc
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from cmbrl.errors import InputError, TrainingError
from cmbrl.flows import servers
from cmbrl.flows.links import publish_link
from cmbrl.flows.sweep.cell import Cell
from cmbrl.flows.sweep.computing import compute_stage
from cmbrl.flows.sweep.executors import Ending, dask_client, endings
from cmbrl.flows.sweep.ledger import Ledger
from cmbrl.flows.sweep.plan import FILES, Sweep, plan
from cmbrl.flows.sweep.progress import Progress
from cmbrl.flows.sweep.rendering import as_markdown, as_text, write_summary
from cmbrl.flows.sweep.results import Summary
from cmbrl.flows.tracking_process import Tracking
from cmbrl.flows.watching import Watcher, as_flow
from cmbrl.storage.records import Json
from cmbrl.utils.progress import run_in_background
from cmbrl.utils.runtime import resolve_device

WRITE_SECONDS = 5


def run_sweep(sweep: Sweep, served: Watcher | None = None) -> Summary:
    """`served` watches the flow run that Prefect started for this sweep, if it did."""
    sweep.output.check(*FILES)
    if sweep.scheduler is None:
        resolve_device(sweep.params.device)
    cells = plan(sweep)
    planned = [*cells, *(inner for cell in cells for inner in cell.inner)]
    keys = [cell.folder.name for cell in planned]
    with _claimed(sweep), Tracking() as tracking:
        progress = Progress(cells, sweep, Ledger(sweep.out, sweep.name, keys), tracking)
        missing = [cell for cell in planned if not cell.folder.exists()]
        print(f"{len(planned)} cells, of which {len(missing)} are still to run.", flush=True)
        if others := len(list(sweep.out.glob("cells/*"))) - len(planned) + len(missing):
            print(f"{others} cells from other settings, data or code stay in cells/.", flush=True)
        tracking.start()
        if missing:
            servers.check_configured_servers()
            _refuse_bad_data(missing, sweep)
            tracking.open_store()
        try:
            progress.add_finished([cell for cell in cells if cell.folder.exists()])
            if missing:
                _run(missing, sweep, progress, served)
            ranking = progress.ranking
            with sweep.output.writing(keep_rest=True) as new:
                write_summary(ranking, new, Path(sweep.params.data.source).name)
            progress.close()
        except BaseException as error:
            progress.abandon("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
    print(
        "",
        as_text(ranking.summary, ranking.lines),
        "",
        f"Outputs in {sweep.out}: {', '.join(FILES)}",
        sep="\n",
    )
    if tracking.working:
        print(f"In MLflow, which `cmbrl ui` serves: {progress.link()}")
    return ranking.summary


@contextmanager
def _claimed(sweep: Sweep) -> Iterator[None]:
    try:
        lock = FileLock(sweep.out / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another sweep is running in {sweep.out}. Wait for it, or stop it."
        ) from None
    with lock:
        with sweep.output.writing(keep_rest=True):
            pass  # The manifest alone marks the folder as a sweep's.
        yield


def _prepared_here(cells: Sequence[Cell], sweep: Sweep) -> list[Cell]:
    """List a cell for each split of the data that this process may prepare ahead of the workers."""
    if sweep.scheduler is not None or any(cell.params.images.finetune_steps for cell in cells):
        return []
    return list({cell.stage_folder("prepare"): cell for cell in cells}.values())


def _refuse_bad_data(cells: Sequence[Cell], sweep: Sweep) -> None:
    """Data is bad if no cell can be prepared. This also extracts features, on all cores."""
    errors = []
    for cell in _prepared_here(cells, sweep):
        try:
            return compute_stage(cell, "prepare", Watcher())
        except InputError as error:
            errors.append(error)
    if errors and not any(sweep.out.glob("cells/*")):
        raise errors[0]


def _preparing_meanwhile(address: Callable[[], str], cells: Sequence[Cell]) -> str:
    """Wait for Prefect's server, and spend that time on the cells' data."""
    with run_in_background(address) as waiting:
        for cell in takewhile(lambda _: not waiting.done(), cells):
            with suppress(Exception):  # It comes again in the cell, which records it.
                compute_stage(cell, "prepare", Watcher())
        return waiting.result()


class _CellsFailed(TrainingError):
    """Fails the sweep's flow run."""


def _run(cells: Sequence[Cell], sweep: Sweep, progress: Progress, served: Watcher | None) -> None:
    flow_run, address = None, servers.prefect_address()
    from cmbrl.flows.prefect import cancel_unfinished, stopping_on_cancel

    def work(watcher: Watcher) -> None:
        nonlocal flow_run
        flow_run = watcher.run_id
        with stopping_on_cancel(url, flow_run, bool(served)) if flow_run else nullcontext():
            _follow(endings(cells, client, flow_run and url), len(cells), watcher, progress)

    try:
        with dask_client(sweep.workers, sweep.scheduler) as client, suppress(_CellsFailed):
            url = _preparing_meanwhile(address, _prepared_here(cells, sweep))
            if served:
                work(served)
            else:
                as_flow(url, "cmbrl sweep", sweep.name, work, cancellable=True)
    except BaseException as error:
        if flow_run and not isinstance(error, Exception):
            cancel_unfinished(url, flow_run)
        raise


def _follow(
    endings: Iterable[tuple[Cell, Ending]], count: int, watcher: Watcher, progress: Progress
) -> None:
    """Record each cell as it ends, in the terminal, Prefect, MLflow and results.csv."""

    def link_cells(wait: bool) -> None:
        for ending, link in progress.logged(wait):
            if ending.flow_run:
                publish_link(watcher, "cell", link, ending.flow_run)

    watcher.log(f"{count} cells are to run.")
    if link := progress.link():
        publish_link(watcher, "sweep", link)
    for number, (cell, ending) in enumerate(endings, start=1):
        ending = Ending(flow_run=ending.flow_run) if cell.folder.exists() else ending
        row = progress.add(cell, ending)
        if number == 1:
            gc.freeze()  # All is imported by now, and each full collection would walk it.
        start = f"[{number}/{count}] {cell.name}: "
        print(start + _outcome(row, ending.error), file=sys.stderr)
        watcher.log(start + _outcome(row, ending.shared_error))
        link_cells(wait=False)
        if progress.rows and time.monotonic() - progress.written > WRITE_SECONDS:
            progress.write()
    link_cells(wait=True)
    summary = progress.ranking.summary
    watcher.publish("sweep-results", as_markdown(summary, progress.ranking.lines))
    if summary.failed:
        raise _CellsFailed(f"{summary.failed} cells failed. results.csv says why.")


def _outcome(row: Json, error: str) -> str:
    if error:
        return f"failed: {error}"
    found = [
        f"{name} {row[name]:.3f}"
        for name in ("accuracy", "auroc", "r2")
        if row.get(name) is not None
    ]
    return ", ".join([*found, f"{row['seconds']:.0f} s"])
