"""Run a sweep's missing cells, and write its results."""

import gc
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from cmbrl.errors import InputError
from cmbrl.flows import servers
from cmbrl.flows.cancelling import mark_cancelled, stopping_on_cancel
from cmbrl.flows.links import publish_link
from cmbrl.flows.stores import stores_created_meanwhile
from cmbrl.flows.sweep.cell import Cell
from cmbrl.flows.sweep.ledger import FILES, Ledger
from cmbrl.flows.sweep.plan import Sweep, plan
from cmbrl.flows.sweep.rendering import as_markdown, as_text, write_summary
from cmbrl.flows.sweep.results import Summary, inner_scores, result_row, results_table
from cmbrl.flows.watching import Watcher, as_flow, prefect_address
from cmbrl.inputs.tables.output import write_csv
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import resolve_device

if TYPE_CHECKING:
    from cmbrl.flows.sweep.executors import Ending

WRITE_SECONDS = 5


class _Progress:
    """The rows of the cells that have ended, in the order of the plan."""

    def __init__(self, cells: Sequence[Cell], sweep: Sweep) -> None:
        self.cells, self.sweep, self.written = cells, sweep, 0.0
        self.grid = list(dict.fromkeys(key for cell in cells for key in cell.grid))
        self.rows: dict[str, Json] = {}
        self.inner: dict[str, Json] = {}
        self.inner_errors: dict[str, str] = {}

    def add(self, cell: Cell, error: str, run_id: str | None) -> Json:
        row = result_row(cell, error, run_id)
        if cell.excluded is None:
            self.rows[cell.name] = row
        elif error:
            self.inner_errors[cell.name] = (
                f"When {cell.params.data.test_domain} was left out too: {error}"
            )
        return row

    def _row(self, cell: Cell) -> Json:
        """Build a cell's row of results.csv.

        A cell whose grid values could not be scored has failed, whatever its own scores.
        """
        self.inner[cell.name] = self.inner.get(cell.name) or inner_scores(cell)
        row = self.rows[cell.name] | self.inner[cell.name]
        errors = [self.inner_errors[c.name] for c in cell.inner if c.name in self.inner_errors]
        return row | {"status": "failed", "error": row["error"] or errors[0]} if errors else row

    def write(self) -> Summary:
        table = results_table([self._row(cell) for cell in self.cells if cell.name in self.rows])
        with self.sweep.output.writing(keep_rest=True) as new:
            write_csv(table, new / "results.csv")
        self.written = time.monotonic()
        return Summary(table, self.grid, self.sweep.select, self.sweep.select_on)


def run_sweep(sweep: Sweep, served: Watcher | None = None) -> Summary:
    """`served` watches the flow run that Prefect started for this sweep, if it did."""
    sweep.output.check(*FILES)
    if sweep.scheduler is None:
        resolve_device(sweep.params.device)
    cells = plan(sweep)
    planned = [*cells, *(inner for cell in cells for inner in cell.inner)]
    identity = repr((sorted(cell.folder.name for cell in planned), sweep.select))
    with _claimed(sweep):
        ledger, progress = Ledger(sweep.out, sweep.name, identity), _Progress(cells, sweep)
        missing = [cell for cell in planned if not cell.folder.exists()]
        print(f"{len(planned)} cells, of which {len(missing)} are still to run.", flush=True)
        if others := len(list(sweep.out.glob("cells/*"))) - len(planned) + len(missing):
            print(f"{others} cells from other settings, data or code stay in cells/.", flush=True)
        if missing:
            servers.check_configured_servers()
            _refuse_bad_data(missing, sweep)
        try:
            for cell in cells:
                if cell.folder.exists():
                    progress.add(cell, "", ledger.adopt(cell))
            if missing:
                _run(missing, sweep, ledger, progress, served)
            summary = progress.write()
            if missing:
                ledger.log_choices(progress.inner, cells)
            with sweep.output.writing(keep_rest=True) as new:
                write_summary(summary, sweep.out, new, Path(sweep.params.data.source).name)
            ledger.close(summary)
        except BaseException as error:
            ledger.abandon("FAILED" if isinstance(error, Exception) else "KILLED")
            if progress.rows and not isinstance(error, Exception):
                progress.write()
            raise
    print("", as_text(summary), "", f"Outputs in {sweep.out}: {', '.join(FILES)}", sep="\n")
    if ledger.used and ledger.working:
        print(f"In MLflow, which `cmbrl ui` serves: {ledger.tracker.link(ledger.parent)}")
    return summary


@contextmanager
def _claimed(sweep: Sweep) -> Iterator[None]:
    out = sweep.out
    try:
        lock = FileLock(out / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another sweep is running in {out}. Wait for it, or stop it.") from None
    with lock:
        with sweep.output.writing(keep_rest=True):
            pass  # The manifest alone marks the folder as a sweep's.
        yield


def _refuse_bad_data(cells: Sequence[Cell], sweep: Sweep) -> None:
    """Data is bad if no cell can be prepared. This also extracts features, on all cores."""
    from cmbrl.flows.sweep.computing import compute_stage

    if sweep.scheduler is not None or any(cell.params.images.finetune_steps for cell in cells):
        return
    errors = []
    for cell in {cell.stage_folder("prepare"): cell for cell in cells}.values():
        try:
            return compute_stage(cell, "prepare", Watcher())
        except InputError as error:
            errors.append(error)
    if not any(sweep.out.glob("cells/*")):
        raise errors[0]


class _CellsFailed(Exception):
    """Fails the sweep's flow run."""


def _run(
    cells: Sequence[Cell], sweep: Sweep, ledger: Ledger, progress: _Progress, served: Watcher | None
) -> None:
    from cmbrl.flows.sweep.executors import dask_client, endings

    flow_run = None

    def work(watcher: Watcher) -> None:
        nonlocal flow_run
        flow_run = watcher.run_id
        with stopping_on_cancel(url, flow_run, bool(served)) if flow_run else nullcontext():
            _follow(endings(cells, client, flow_run and url), len(cells), watcher, ledger, progress)

    with prefect_address() as address, stores_created_meanwhile(prefect=False):
        try:
            with dask_client(sweep.workers, sweep.scheduler) as client, suppress(_CellsFailed):
                for module in ("prefect.flow_engine", "cmbrl.flows.tracking"):
                    import_module(module)  # While the server starts.
                url = address()
                if served:
                    work(served)
                else:
                    as_flow(url, "cmbrl sweep", ledger.name, work)
        except BaseException as error:
            if flow_run and not isinstance(error, Exception):
                mark_cancelled(url, flow_run)
            raise


def _follow(
    endings: Iterator[tuple[Cell, "Ending"]],
    count: int,
    watcher: Watcher,
    ledger: Ledger,
    progress: _Progress,
) -> None:
    """Record each cell as it ends, in the terminal, Prefect, MLflow and results.csv."""
    watcher.log(f"{count} cells are to run.")
    if link := ledger.link():
        publish_link(watcher, "sweep", link)
    for number, (cell, ending) in enumerate(endings, start=1):
        error = "" if cell.folder.exists() else ending.error
        run_id = ledger.log_cell(cell, error) if cell.excluded is None else None
        row = progress.add(cell, error, run_id)
        if number == 1:
            gc.freeze()  # All is imported by now, and each full collection would walk it.
        if run_id and ending.flow_run:
            publish_link(watcher, "cell", ledger.tracker.link(run_id), ending.flow_run)
        line = f"[{number}/{count}] {cell.name}: {f'failed: {error}' if error else _score(row)}"
        sys.stderr.write(
            f"{line}\n"
        )  # A served sweep logs what is printed, and would have it twice.
        watcher.log(line)
        if progress.rows and time.monotonic() - progress.written > WRITE_SECONDS:
            progress.write()
    summary = progress.write()
    watcher.publish("sweep-results", as_markdown(summary))
    if summary.failed:
        raise _CellsFailed(f"{summary.failed} cells failed. results.csv says why.")


def _score(row: Json) -> str:
    found = [
        f"{name} {row[name]:.3f}"
        for name in ("accuracy", "auroc", "r2")
        if row.get(name) is not None
    ]
    return ", ".join([*found, f"{row['seconds']:.0f} s"])
