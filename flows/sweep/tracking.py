"""Record a sweep: in its folder, and in MLflow as a parent run with a child for each cell.

Only the command logs, so workers need no tracking server. MLflow itself says which cells it has, so
one that was never logged, or was deleted, is logged by the next run of the sweep.
"""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

import pandas as pd

from cmbrl.flows.sharing import TOO_FEW, file_names_only
from cmbrl.flows.sweep.cell import Cell
from cmbrl.flows.sweep.executors import Ending
from cmbrl.flows.sweep.plan import FILES, Sweep
from cmbrl.flows.sweep.rendering import write_summary
from cmbrl.flows.sweep.results import Ranking, Summary, inner_scores, result_row, results_table
from cmbrl.flows.tracking import DESCRIPTION, RunRecord, training_record, warning_on_failure
from cmbrl.io.files import as_csv, write_csv
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import without_folders

T = TypeVar("T")
FOLDER_TAG = "cmbrl.sweep"
MAX_MODEL_BYTES = 50 * 2**20
"""A larger model, one with a backbone, would be copied once per cell. It stays in its folder."""


class SweepRun:
    """The parent run of a sweep in MLflow."""

    def __init__(self, sweep: Sweep, cells: Sequence[Cell]) -> None:
        """Extend the run of an earlier sweep in this folder whose cells are all among these.

        Of several, that is the one with the most cells. Without any, start a run.
        """
        # MLflow takes seconds to import, in which Prefect's server can start.
        from cmbrl.flows.mlflow import KEY_TAG, MAX_NAME, PARENT, Tracker, shortened

        self.tracker = tracker = Tracker()
        client, tags = tracker.client, {FOLDER_TAG: _id_of(sweep.out)}
        status = {run.info.run_id: run.info.status for run in tracker.search(tags)}
        children = {}
        for parent in status:
            runs = tracker.search({PARENT: parent})
            children[parent] = {run.data.tags.get(KEY_TAG): run.info for run in runs}
        keys = {None, *(cell.folder.name for cell in cells)}
        if extended := [parent for parent in children if children[parent].keys() <= keys]:
            self.id = max(extended, key=lambda parent: len(children[parent]))
            client.update_run(self.id, "RUNNING", shortened(sweep.name, MAX_NAME))
        else:
            self.id = tracker.start(sweep.name, tags).info.run_id
        for other in status.keys() - {self.id}:
            if not children[other]:  # It was stopped before its first cell.
                client.delete_run(other)
            elif status[other] == "RUNNING":  # Only one sweep runs in a folder, so it was killed.
                client.set_terminated(other, "KILLED")
        self.cells, self.link = children.get(self.id, {}), tracker.logged(self.id).link

    def log_cell(self, cell: Cell, error: str) -> str:
        """Log a cell's folder or its error, unless MLflow has the finished cell. Return its id."""
        known = self.cells.get(cell.folder.name)
        if known and known.status == "FINISHED" and not error:  # Its folder need not be read.
            return str(known.run_id)
        if error:
            params = without_folders(apply_method(cell.params))
            record = RunRecord(cell.name, params, tags={"error": error})
        else:
            size = sum(file.stat().st_size for file in (cell.folder / "model").rglob("*"))
            is_small = size <= MAX_MODEL_BYTES
            record = training_record(cell.name, cell.params, cell.folder, cell.result(), is_small)
        return self.tracker.log(record, self.id, cell.folder.name).id


def _id_of(folder: Path) -> str:
    """Give the random id that marks a folder's runs in MLflow, and goes along if it is moved."""
    file = folder / ".sweep-id"
    if not (file.exists() and file.read_text().isalnum()):
        file.write_text(uuid4().hex)
    return file.read_text()


class Progress:
    """The cells that have ended, as rows of results.csv and as runs in MLflow."""

    def __init__(self, sweep: Sweep, cells: Sequence[Cell]) -> None:
        self.sweep, self.cells, self.is_written = sweep, cells, False
        self.endings: dict[Path, Ending] = {}
        file = sweep.out / "results.csv"
        earlier = pd.read_csv(file, dtype=str) if file.exists() else pd.DataFrame()
        self.run_ids = dict(earlier.reindex(columns=["model", "mlflow_run_id"]).dropna().to_numpy())
        """By the cell's model. Those of an earlier results.csv stay if MLflow does not answer."""
        self.run: SweepRun | None = None
        with warning_on_failure():
            self.run = SweepRun(sweep, cells)

    def _in_mlflow(self, work: Callable[[SweepRun], T]) -> T | None:
        """After one failure nothing more is tried, since each try would wait for its retries."""
        if self.run:
            with warning_on_failure():
                return work(self.run)
            self.run = None
        return None

    def add(self, cell: Cell, ending: Ending) -> str | None:
        """Record a cell that has ended, and return its link in MLflow if it has one."""
        self.endings[cell.folder] = ending

        def log(run: SweepRun) -> str:
            self.run_ids[cell.model] = run.log_cell(cell, ending.shared_error)
            return run.tracker.logged(self.run_ids[cell.model]).link

        return self._in_mlflow(log) if cell.excluded is None else None

    def _ending(self, cell: Cell) -> Ending:
        """A cell has also failed if its grid values could not be scored."""
        for inner in () if self.endings[cell.folder].error else cell.inner:
            if (own := self.endings.get(inner.folder, Ending())).error:
                start = f"When {inner.params.data.test_domain} was left out too: "
                return Ending(start + own.error, start + own.shared_error)
        return self.endings[cell.folder]

    def write_results(self) -> pd.DataFrame | None:
        """Write results.csv, and remove the page and tables that were made of an earlier one."""
        ended = [cell for cell in self.cells if cell.folder in self.endings]
        if not ended:
            return None
        rows = [result_row(c, self._ending(c).error, self.run_ids.get(c.model)) for c in ended]
        with self.sweep.output.writing(keep_rest=True) as new:
            write_csv(table := results_table(rows), new / "results.csv")
        for name in set(FILES) - {"results.csv"}:
            (self.sweep.out / name).unlink(missing_ok=True)
        self.is_written = True
        return table

    @cached_property
    def ranking(self) -> Ranking:
        """Once all cells have ended, rank the methods and write the sweep's files."""
        sweep, grid = self.sweep, dict.fromkeys(key for cell in self.cells for key in cell.grid)
        summary = Summary(self.write_results(), list(grid), sweep.select, sweep.select_on)
        ranking = Ranking(summary, sweep.out)
        with sweep.output.writing(keep_rest=True) as new:
            write_summary(ranking, new, Path(sweep.params.data.source).name)
        return ranking

    @cached_property
    def is_shareable(self) -> bool:
        """Once all cells have ended, whether the table may leave the folder.

        An average would give a withheld score away, so it is all or nothing.
        """
        return not any(own.scores_too_few_people() for c in self.cells for own in (c, *c.inner))

    def log_table(self) -> None:
        """Once all cells have ended, log the table, the files and the cells' inner scores."""
        summary = self.ranking.summary

        def log(run: SweepRun) -> None:
            if not self.is_shareable:
                return run.tracker.add(run.id, RunRecord("", {}, tags={DESCRIPTION: TOO_FEW}))
            for cell in self.cells:
                if scores := inner_scores(cell):
                    run.tracker.add(self.run_ids[cell.model], RunRecord("", {}, metrics=scores))
            run.tracker.add(run.id, self._table_record(summary))

        self._in_mlflow(log)

    def _table_record(self, summary: Summary) -> RunRecord:
        shared = summary.results.assign(error=[self._ending(c).shared_error for c in self.cells])
        shared[summary.grid] = shared[summary.grid].map(file_names_only)
        files = {name: (self.sweep.out / name).read_bytes() for name in FILES}
        files["results.csv"] = as_csv(shared)
        files["report.html"] = without_links(files["report.html"])
        averages = summary.mean.iloc[:, -1].dropna() / summary.factor
        metrics = {f"mean_test_{summary.metric}": averages.to_dict()}
        # MLflow draws a table's entries with no space between them.
        table = files["table.md"].decode().replace(" | ", "&emsp;&emsp;| ")
        return RunRecord("", {}, metrics=metrics, tags={DESCRIPTION: table}, files=files)

    def end(self, status: str) -> None:
        """End the run in MLflow. A sweep that was stopped gets a results.csv of what has ended."""
        self._in_mlflow(lambda run: run.tracker.client.set_terminated(run.id, status))
        if not self.is_written:
            self.write_results()


def without_links(page: bytes) -> bytes:
    """A copy outside the sweep's folder has no cells beside it."""
    return re.sub(rb' href="cells/\w+/report.html"', b"", page)
