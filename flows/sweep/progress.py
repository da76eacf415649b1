"""Record a sweep's cells as they end: in results.csv, and meanwhile in MLflow."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import cached_property, partial

from cmbrl.flows.reproduction import training_record
from cmbrl.flows.run_record import RunRecord
from cmbrl.flows.sharing import WITHHELD, file_names_only
from cmbrl.flows.sweep.cell import Cell
from cmbrl.flows.sweep.executors import Ending
from cmbrl.flows.sweep.ledger import Ledger
from cmbrl.flows.sweep.page import without_links
from cmbrl.flows.sweep.plan import FILES, Sweep
from cmbrl.flows.sweep.ranking import Ranking
from cmbrl.flows.sweep.results import Summary, inner_scores, result_row, results_table
from cmbrl.flows.tracking_process import Tracking
from cmbrl.inputs.tables.output import write_csv
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import without_folders
from cmbrl.storage.files import scratch_near
from cmbrl.storage.records import Json

MAX_MODEL_BYTES = 50 * 2**20
"""A larger model, one with a backbone, would be copied once per cell. It stays in its folder."""


class Progress:
    """The rows of the cells that have ended, in the order of the plan."""

    def __init__(
        self, cells: Sequence[Cell], sweep: Sweep, ledger: Ledger, tracking: Tracking
    ) -> None:
        self.cells, self.sweep, self.ledger, self.tracking = cells, sweep, ledger, tracking
        self.grid = list(dict.fromkeys(key for cell in cells for key in cell.grid))
        self.written = 0.0
        self.rows: dict[str, Json] = {}
        self.inner: dict[str, Json] = {}
        self.inner_errors: dict[str, str] = {}
        self.withheld: set[str] = set()
        """The errors that may quote the data."""
        self.logging: deque[tuple[Cell, Ending, Future[tuple[str, str] | None]]] = deque()

    @cached_property
    def _opening(self) -> "Future[tuple[str, dict[str, str]] | None]":
        return self.tracking.submit(self.ledger.open)

    def link(self) -> str | None:
        """Open the sweep's run in MLflow, and return its address."""
        return opened[0] if (opened := self._opening.result()) else None

    def add(self, cell: Cell, ending: Ending) -> Json:
        """Record a cell that has just ended, and begin to log it."""
        row, error = result_row(cell, ending.error, None), ending.error
        if cell.excluded is None:
            self.rows[cell.id] = row
            work = partial(self.ledger.log_cell, cell.folder.name, _record(cell, ending))
            _ = self._opening
            self.logging.append((cell, ending, self.tracking.submit(work)))
        elif error:
            error = f"When {cell.params.data.test_domain} was left out too: {error}"
            self.inner_errors[cell.id] = error
        if ending.shared_error == WITHHELD:
            self.withheld.add(error)
        return row

    def add_finished(self, cells: Sequence[Cell]) -> None:
        """Record the cells of an earlier sweep, and begin to log those that MLflow lacks."""
        opened = self._opening.result() if cells else None
        runs = opened[1] if opened else self.ledger.noted_runs()
        for cell in cells:
            if opened and cell.folder.name not in runs:
                self.add(cell, Ending())
            else:
                self.rows[cell.id] = result_row(cell, "", runs.get(cell.folder.name))

    def logged(self, wait: bool = False) -> Iterator[tuple[Ending, str]]:
        """Note the runs that MLflow has got by now, and yield their cells' endings and links."""
        while self.logging and (wait or self.logging[0][2].done()):
            cell, ending, future = self.logging[0]
            found = future.result()
            self.logging.popleft()
            if found:
                self.rows[cell.id]["mlflow_run_id"] = found[0]
                yield ending, found[1]

    def _row(self, cell: Cell) -> Json:
        """Build a cell's row of results.csv.

        A cell whose grid values could not be scored has failed, whatever its own scores.
        """
        self.inner[cell.id] = self.inner.get(cell.id) or inner_scores(cell)
        row = self.rows[cell.id] | self.inner[cell.id]
        errors = [self.inner_errors[c.id] for c in cell.inner if c.id in self.inner_errors]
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
    def ranking(self) -> Ranking:
        """This is for when all cells have ended."""
        list(self.logged(wait=True))
        return Ranking(self.write(), self.sweep.out)

    def close(self) -> None:
        """Give the sweep's run its table and files."""
        summary = self.ranking.summary
        if not self.link():
            return
        choices = {c.folder.name: self.inner[c.id] for c in self.cells if self.inner[c.id]}
        files = {name: (self.sweep.out / name).read_bytes() for name in FILES}
        files["report.html"] = without_links(files["report.html"])
        with scratch_near(self.sweep.out) as scratch:
            shared = summary.results.replace({"error": dict.fromkeys(self.withheld, WITHHELD)})
            shared[self.grid] = shared[self.grid].map(file_names_only)
            write_csv(shared, scratch / "results.csv")
            files["results.csv"] = (scratch / "results.csv").read_bytes()
        averages = summary.mean.iloc[:, -1].dropna() / summary.factor
        # MLflow draws a table's cells with no space between them.
        note = files["table.md"].decode().replace(" | ", "&emsp;&emsp;| ")[:5_000]
        metrics = {f"mean_test_{summary.metric}": averages.to_dict()}
        record = RunRecord("", {}, metrics=metrics, tags={"mlflow.note.content": note}, files=files)
        status = "FAILED" if summary.failed else "FINISHED"
        self.tracking.call(partial(self.ledger.close, record, status, choices))

    def abandon(self, status: str) -> None:
        """Cells that wait to be logged are left to the next sweep. A final table keeps its page."""
        for _, _, future in self.logging:
            future.cancel()
        if "_opening" in vars(self):
            self.tracking.call(partial(self.ledger.abandon, status))
        if status == "KILLED" and self.rows and "ranking" not in vars(self):
            self.write()


def _record(cell: Cell, ending: Ending) -> RunRecord:
    if ending.error:
        tags = {"error": ending.shared_error[:1_000]}
        return RunRecord(cell.name, without_folders(apply_method(cell.params)), tags=tags)
    size = sum(file.stat().st_size for file in (cell.folder / "model").rglob("*"))
    with_model = size <= MAX_MODEL_BYTES
    return training_record(cell.name, cell.params, cell.folder, cell.result(), with_model)
