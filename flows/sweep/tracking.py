"""A sweep in MLflow: one parent run, a child for each cell, and below that one for each phase.

Only the command logs, so workers need no tracking server. MLflow itself says which cells it has, so
one that was never logged, or was deleted, is logged by the next run of the sweep.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from uuid import uuid4

import pandas as pd

from cmbrl.flows.mlflow import MAX_NAME, Tracker, shortened
from cmbrl.flows.sharing import file_names_only
from cmbrl.flows.sweep.cell import Cell
from cmbrl.flows.sweep.plan import FILES, Sweep
from cmbrl.flows.sweep.rendering import without_links
from cmbrl.flows.sweep.results import Summary
from cmbrl.flows.tracking import DESCRIPTION, LoggedRun, RunRecord, training_record
from cmbrl.io.files import as_csv
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import without_folders
from cmbrl.storage.records import Json

FOLDER_TAG = "cmbrl.sweep"
MAX_MODEL_BYTES = 50 * 2**20
"""A larger model, one with a backbone, would be copied once per cell. It stays in its folder."""


class SweepRun:
    """The parent run of a sweep."""

    def __init__(self, sweep: Sweep, cells: Collection[Cell]) -> None:
        """Extend the run of an earlier sweep in this folder whose cells are all among these.

        Of several, that is the one with the most cells. Without any, start a run.
        """
        self.sweep, self.tracker = sweep, Tracker()
        client, tags = self.tracker.client, {FOLDER_TAG: _id_of(sweep.out)}
        status = {run.info.run_id: run.info.status for run in self.tracker.search(tags)}
        logged = {run_id: self.tracker.children(run_id).keys() for run_id in status}
        keys = {cell.folder.name for cell in cells}
        extended = [run_id for run_id in logged if logged[run_id] <= keys]
        if extended:
            self.id = max(extended, key=lambda run_id: len(logged[run_id]))
            client.update_run(self.id, "RUNNING", shortened(sweep.name, MAX_NAME))
        else:
            self.id = self.tracker.start(sweep.name, tags).info.run_id
        for other in status.keys() - {self.id}:
            if not logged[other]:  # It was stopped before its first cell.
                client.delete_run(other)
            elif status[other] == "RUNNING":  # Only one sweep runs in a folder, so it was killed.
                client.set_terminated(other, "KILLED")
        self.link = self.tracker.link(self.id)

    def log_cell(self, cell: Cell, error: str) -> LoggedRun:
        """Log a cell's folder or its error, unless MLflow has the finished cell."""
        known = self.tracker.children(self.id).get(key := cell.folder.name)
        if known and known.info.status == "FINISHED" and not error:  # Its folder need not be read.
            return LoggedRun(known.info.run_id, self.tracker.link(known.info.run_id))
        return self.tracker.log(_cell_record(cell, error), self.id, key)

    def log_table(
        self, summary: Summary, shared_errors: Mapping[str, str], inner: Mapping[str, Json]
    ) -> None:
        """Log the table and the files, and the `inner` scores of the cells with those run ids."""
        for run_id, scores in inner.items():
            self.tracker.add(run_id, RunRecord("", {}, metrics=scores))
        files = {name: (self.sweep.out / name).read_bytes() for name in FILES}
        files["report.html"] = without_links(files["report.html"])
        files["results.csv"] = as_csv(_shared_results(summary, shared_errors))
        averages = summary.mean.iloc[:, -1].dropna() / summary.factor
        metrics = {f"mean_test_{summary.metric}": averages.to_dict()}
        self.tracker.add(self.id, RunRecord("", {}, metrics=metrics, files=files))
        # MLflow draws a table's entries with no space between them.
        self.describe(files["table.md"].decode().replace(" | ", "&emsp;&emsp;| "))

    def describe(self, markdown: str) -> None:
        self.tracker.add(self.id, RunRecord("", {}, tags={DESCRIPTION: markdown}))

    def end(self, status: str) -> None:
        self.tracker.client.set_terminated(self.id, status)


def _id_of(folder: Path) -> str:
    """Give the random id that marks a folder's runs in MLflow, and goes along if it is moved."""
    file = folder / ".sweep-id"
    if not (file.exists() and file.read_text().isalnum()):
        file.write_text(uuid4().hex)
    return file.read_text()


def _cell_record(cell: Cell, error: str) -> RunRecord:
    if error:
        params = without_folders(apply_method(cell.params))
        return RunRecord(cell.name, params, tags={"error": error})
    size = sum(file.stat().st_size for file in (cell.folder / "model").rglob("*"))
    with_model = size <= MAX_MODEL_BYTES
    return training_record(cell.name, cell.params, cell.folder, cell.result(), with_model)


def _shared_results(summary: Summary, shared_errors: Mapping[str, str]) -> pd.DataFrame:
    shared = summary.results.replace({"error": shared_errors})
    shared[summary.grid] = shared[summary.grid].map(file_names_only)
    return shared
