"""Run a sweep's missing cells, and record each in the terminal, results.csv, Prefect and MLflow."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import pandas as pd
from filelock import FileLock, Timeout

from cmbrl.errors import InputError, TrainingError
from cmbrl.flows import servers
from cmbrl.flows.mlflow import status_after
from cmbrl.flows.prefect import cancel_unfinished, stopping_on_cancel
from cmbrl.flows.sharing import TOO_FEW
from cmbrl.flows.sweep.cell import Cell, prepare_rows
from cmbrl.flows.sweep.executors import Ending, dask_client, endings
from cmbrl.flows.sweep.plan import FILES, Sweep, plan
from cmbrl.flows.sweep.ranking import Ranking
from cmbrl.flows.sweep.rendering import as_markdown, as_text, write_summary
from cmbrl.flows.sweep.results import Summary, inner_scores, result_row, results_table
from cmbrl.flows.sweep.tracking import SweepRun
from cmbrl.flows.tracking import warning_on_failure
from cmbrl.flows.watching import Watcher, as_flow
from cmbrl.io.files import write_csv
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import resolve_device

T = TypeVar("T")
WRITE_SECONDS = 5
"""results.csv is written anew at most this often."""


def run_sweep(sweep: Sweep, served: Watcher | None = None) -> Summary:
    """`served` watches the flow run that Prefect started for this sweep, if it did."""
    sweep.output.check(*FILES)
    if sweep.scheduler is None:
        resolve_device(sweep.params.device)
    cells = plan(sweep)
    planned = [*cells, *(inner for cell in cells for inner in cell.inner)]
    with _claimed(sweep):
        missing = [cell for cell in planned if not cell.folder.exists()]
        print(f"{len(planned)} cells, of which {len(missing)} are still to run.", flush=True)
        if others := len(list(sweep.out.glob("cells/*"))) - len(planned) + len(missing):
            print(f"{others} cells from other settings, data or code stay in cells/.", flush=True)
        if missing:
            servers.check_configured_servers()
            _refuse_bad_data(missing, sweep)
            address = servers.prefect_address()  # A temporary server starts meanwhile.
        with _recording(sweep, cells) as progress:
            if missing:
                _run(missing, progress, address, served)
            ranking = progress.ranking
    print(f"\n{as_text(ranking.summary, ranking.lines)}\n")
    print(f"Outputs in {sweep.out}: {', '.join(FILES)}")
    if progress.run:
        print(f"In MLflow, which `cmbrl ui` serves: {progress.run.link}")
    return ranking.summary


class Progress:
    """The cells that have ended, as rows of results.csv and as runs in MLflow."""

    def __init__(self, sweep: Sweep, cells: Sequence[Cell]) -> None:
        self.sweep, self.cells = sweep, cells
        self.grid = list(dict.fromkeys(key for cell in cells for key in cell.grid))
        self.rows: dict[str, Json] = {}
        self.inner_scores: dict[str, Json] = {}
        self.inner_errors: dict[str, str] = {}
        """These three are by the cell's id."""
        self.shared_errors: dict[str, str] = {}
        """What MLflow gets in place of each error."""
        self.earlier_runs = _earlier_runs(sweep.out / "results.csv")
        self.written = 0.0
        self.run: SweepRun | None = None
        with warning_on_failure():
            self.run = SweepRun(sweep, cells)

    def in_mlflow(self, work: Callable[[SweepRun], T]) -> T | None:
        """After one failure nothing more is tried, since each try would wait for its retries."""
        if self.run:
            with warning_on_failure():
                return work(self.run)
            self.run = None
        return None

    def add(self, cell: Cell, ending: Ending) -> str | None:
        """Record a cell that has ended, and return its link in MLflow if it has one."""
        if cell.excluded is not None:
            if ending.error:
                start = f"When {cell.params.data.test_domain} was left out too: "
                self.inner_errors[cell.id] = start + ending.error
                self.shared_errors[start + ending.error] = start + ending.shared_error
            return None
        self.shared_errors[ending.error] = ending.shared_error
        row = self.rows[cell.id] = result_row(cell, ending.error, None)
        row["mlflow_run_id"] = self.earlier_runs.get(row.get("model", ""))
        if logged := self.in_mlflow(lambda run: run.log_cell(cell, ending.shared_error)):
            row["mlflow_run_id"] = logged.id
        return logged.link if logged else None

    def _row(self, cell: Cell) -> Json:
        """Complete a cell's row. It has failed if its grid values could not be scored."""
        self.inner_scores[cell.id] = self.inner_scores.get(cell.id) or inner_scores(cell)
        row = self.rows[cell.id] | self.inner_scores[cell.id]
        errors = [self.inner_errors[own.id] for own in cell.inner if own.id in self.inner_errors]
        return row | {"status": "failed", "error": row["error"] or errors[0]} if errors else row

    def write(self) -> Summary:
        """Write results.csv, and remove the page and tables that were made of an earlier one."""
        table = results_table([self._row(cell) for cell in self.cells if cell.id in self.rows])
        with self.sweep.output.writing(keep_rest=True) as new:
            write_csv(table, new / "results.csv")
        for name in set(FILES) - {"results.csv"}:
            (self.sweep.out / name).unlink(missing_ok=True)
        self.written = time.monotonic()
        return Summary(table, self.grid, self.sweep.select, self.sweep.select_on)

    @cached_property
    def is_shareable(self) -> bool:
        """Once all cells have ended, whether the table may leave the folder.

        An average would give a withheld score away, so it is all or nothing.
        """
        return not any(own.scores_too_few_people() for c in self.cells for own in (c, *c.inner))

    @cached_property
    def ranking(self) -> Ranking:
        """Once all cells have ended, rank the methods and write the sweep's files."""
        ranking = Ranking(self.write(), self.sweep.out)
        with self.sweep.output.writing(keep_rest=True) as new:
            write_summary(ranking, new, Path(self.sweep.params.data.source).name)
        return ranking


@contextmanager
def _recording(sweep: Sweep, cells: Sequence[Cell]) -> Iterator[Progress]:
    """Begin with the cells that are finished, and end the sweep's run however the block ends."""
    progress = Progress(sweep, cells)
    try:
        for cell in cells:
            if cell.folder.exists():
                progress.add(cell, Ending())
        yield progress
        found = progress.inner_scores.items()
        inner = {progress.rows[key]["mlflow_run_id"]: scores for key, scores in found if scores}
        summary = progress.ranking.summary
        if progress.is_shareable:
            progress.in_mlflow(lambda run: run.log_table(summary, progress.shared_errors, inner))
        else:
            progress.in_mlflow(lambda run: run.describe(TOO_FEW))
        progress.in_mlflow(lambda run: run.end("FAILED" if summary.failed else "FINISHED"))
    except BaseException as error:
        status = status_after(error)
        if status == "KILLED" and progress.rows and "ranking" not in vars(progress):
            progress.write()
        progress.in_mlflow(lambda run: run.end(status))
        raise


def _earlier_runs(results: Path) -> dict[str, str]:
    """Read the run of each model's folder from results.csv, for when MLflow does not answer."""
    table = pd.read_csv(results, dtype=str) if results.exists() else pd.DataFrame()
    return dict(table.reindex(columns=["model", "mlflow_run_id"]).dropna().to_numpy())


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


def _refuse_bad_data(cells: Sequence[Cell], sweep: Sweep) -> None:
    """Data is bad if no cell can be prepared. This also extracts features, on all cores."""
    if sweep.scheduler is not None or any(cell.params.images.finetune_steps for cell in cells):
        return  # That is work for the workers' machines.
    errors = []
    for cell in {cell.stage_folder("prepare"): cell for cell in cells}.values():
        try:
            return prepare_rows(cell)
        except InputError as error:
            errors.append(error)
    if not any(sweep.out.glob("cells/*")):
        raise errors[0]


class _CellsFailed(TrainingError):
    """Fails the sweep's flow run."""


def _run(
    cells: Sequence[Cell], progress: Progress, address: Callable[[], str], served: Watcher | None
) -> None:
    """Run the cells within the sweep's flow run. `address` waits for Prefect's server."""
    sweep, flow_run = progress.sweep, None

    def work(watcher: Watcher) -> None:
        nonlocal flow_run
        flow_run = watcher.run_id
        with stopping_on_cancel(url, flow_run, bool(served)) if flow_run else nullcontext():
            _follow(endings(cells, client, flow_run and url), len(cells), watcher, progress)

    try:
        with dask_client(sweep.workers, sweep.scheduler) as client, suppress(_CellsFailed):
            url = address()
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
    """Record each cell as it ends, and then the table."""
    watcher.log(f"{count} cells are to run.")
    if progress.run:
        watcher.link("sweep", progress.run.link)
    for number, (cell, ending) in enumerate(endings, start=1):
        if cell.folder.exists():  # Its worker may have died after the work was done.
            ending = Ending(flow_run=ending.flow_run)
        start = f"[{number}/{count}] {cell.name}: "
        print(start + _outcome(cell, ending.error), file=sys.stderr)
        shared = TOO_FEW if cell.scores_too_few_people() else _outcome(cell, ending.shared_error)
        watcher.log(start + shared)
        if (link := progress.add(cell, ending)) and ending.flow_run:
            watcher.link("cell", link, ending.flow_run)
        if progress.rows and time.monotonic() - progress.written > WRITE_SECONDS:
            progress.write()
    summary = progress.ranking.summary
    table = as_markdown(summary, progress.ranking.lines)
    watcher.publish("sweep-results", table if progress.is_shareable else TOO_FEW)
    if summary.failed:
        raise _CellsFailed(f"{summary.failed} cells failed. results.csv says why.")


def _outcome(cell: Cell, error: str) -> str:
    if error:
        return f"failed: {error}"
    result = cell.result()
    scores = {name: result["metrics"]["test"].get(name) for name in ("accuracy", "auroc", "r2")}
    found = [f"{name} {score:.3f}" for name, score in scores.items() if score is not None]
    return ", ".join([*found, f"{result['seconds']:.0f} s"])
