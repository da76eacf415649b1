"""A sweep in MLflow: one parent run, a child for each cell, and below that one for each phase.

Only the sweep's own process logs, so workers need no tracking server. A cell that could not be
logged is logged by the next run of the sweep.

Sweeps into one folder that differ in their cells have a parent each, so no table replaces another.
A cell that they share is logged once, and stands below the sweep that ran last.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import UUID

from cmbrl.flows import servers
from cmbrl.flows.stores import follow_move
from cmbrl.flows.sweep.cell import Cell
from cmbrl.flows.sweep.results import Summary
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import flatten
from cmbrl.storage.files import staged_folder
from cmbrl.storage.records import Json, read_record, write_record

if TYPE_CHECKING:
    from cmbrl.flows.tracking import Tracker

MAX_MODEL_BYTES = 50 * 2**20
"""A larger model, one with a backbone, would be copied once per cell. It stays in its folder."""
CELL_TAG = "cmbrl.cell"
FILES = ("report.html", "results.csv", "table.md", "table.tex", "results.png")


class Ledger:
    def __init__(self, out: Path, name: str, identity: str = "") -> None:
        """`identity` holds all that decides the sweep's table."""
        self.key = f"sweep-{hashlib.sha256(identity.encode()).hexdigest()[:20]}"
        self.out, self.name, self.working, self.used = out, name, True, False
        given = os.environ.get("MLFLOW_TRACKING_URI")
        uris = [given] if given else map(servers.local_mlflow_uri, [None, *follow_move()])
        stores = [hashlib.sha256(uri.rpartition("@")[2].encode()).hexdigest()[:12] for uri in uris]
        folders = [out / "mlflow" / store for store in stores]
        self.folder = next((folder for folder in folders if folder.exists()), folders[0])

    def _known(self, key: str) -> Json:
        return read_record(self.folder, key)[0] if (self.folder / f"{key}.json").exists() else {}

    def run_of(self, key: str) -> str | None:
        """Look up the run of a cell's key, if it is logged in full."""
        return self._known(key).get("run_id")

    def _remember(self, key: str, run_id: str, **more: str) -> None:
        with staged_folder(self.folder) as new:
            write_record(new, key, {"run_id": run_id, **more})

    @cached_property
    def tracker(self) -> "Tracker":
        from cmbrl.flows.tracking import Tracker  # A finished sweep does not import MLflow.

        return Tracker()

    @cached_property
    def parent(self) -> str:
        # Only one sweep runs in a folder, so any other that is still open was killed.
        for other in (file.stem for file in self.folder.glob("sweep-*.json")):
            if other != self.key and self._known(other)["status"] == "RUNNING":
                self._end(other, "KILLED")
        run_id = self.run_of(self.key)
        if run_id is None or not self.tracker.reopen(run_id):
            run_id = self.tracker.start(self.name)
        self._remember(self.key, run_id, status="RUNNING")
        self.used = True
        return run_id

    def link(self) -> str | None:
        """Start the sweep's run, and return its address."""
        if self.working:
            with self._logging():
                link = self.tracker.link(self.parent)
        return link if self.working else None

    def adopt(self, cell: Cell) -> str | None:
        """Put a finished cell below this sweep, and log it if that is still to do."""
        known = self._known(key := cell.folder.name)
        if known and known.get("sweep") != self.key and self.working:
            with self._logging():
                if self.tracker.exists(known["run_id"]):
                    self.tracker.client.set_tag(known["run_id"], "mlflow.parentRunId", self.parent)
                    self._remember(key, known["run_id"], sweep=self.key)
                else:
                    known = {}
        return known.get("run_id") or self.log_cell(cell)

    @contextmanager
    def _logging(self) -> Iterator[None]:
        """After one failure nothing more is tried, since each try would wait for its retries."""
        from cmbrl.flows.tracking import tolerating_outage

        self.working = False
        with tolerating_outage():
            yield
            self.working = True

    def log_cell(self, cell: Cell, error: str = "") -> str | None:
        if self.working:
            with self._logging():
                run_id = self._log_cell(cell, error)
            if self.working:
                return run_id
        return None

    def _log_cell(self, cell: Cell, error: str) -> str:
        tracker, key = self.tracker, cell.folder.name
        seconds = 0 if error else cell.result()["seconds"]
        # A run that a kill or a failure left behind is taken up again.
        query = f"tags.`{CELL_TAG}` = '{key}' and tags.`mlflow.parentRunId` = '{self.parent}'"
        earlier = tracker.client.search_runs([tracker.experiment], query, max_results=1)
        if earlier:
            run_id: str = earlier[0].info.run_id
        else:
            run_id = tracker.start(cell.name, self.parent, seconds, **{CELL_TAG: key})
            tracker.log(run_id, flatten(apply_method(cell.params)), {})
        if error:
            tracker.client.set_tag(run_id, "error", error[:1_000])
            tracker.client.set_terminated(run_id, "FAILED")
            return run_id
        if earlier:
            tracker.delete_children(run_id)
            tracker.log(
                run_id, {} if earlier[0].data.params else flatten(apply_method(cell.params)), {}
            )
            if "error" in earlier[0].data.tags:
                tracker.client.delete_tag(run_id, "error")
        from cmbrl.flows.reproduction import log_training

        size = sum(file.stat().st_size for file in (cell.folder / "model").rglob("*"))
        log_training(
            tracker,
            run_id,
            cell.name,
            cell.params,
            cell.folder,
            cell.result(),
            size <= MAX_MODEL_BYTES,
        )
        tracker.finish(run_id, seconds)
        self._remember(key, run_id, sweep=self.key)
        return run_id

    def log_choices(self, scores: Mapping[str, Json], cells: Sequence[Cell]) -> None:
        """Add to each cell's run its scores on the training domains that were left out."""
        for cell in cells:
            if self.working and scores[cell.name] and (run_id := self.run_of(cell.folder.name)):
                with self._logging():
                    self.tracker.log(run_id, {}, scores[cell.name])

    def close(self, summary: Summary) -> None:
        if self.working and (self.used or self._known(self.key).get("status") != "FINISHED"):
            with self._logging():
                averages = summary.mean.iloc[:, -1].dropna() / summary.factor
                self.tracker.log(self.parent, {}, {f"mean_test_{summary.metric}": dict(averages)})
                for name in FILES:
                    self.tracker.client.log_artifact(self.parent, str(self.out / name))
                # MLflow draws a table's cells with no space between them.
                table = (self.out / "table.md").read_text("utf-8")
                note = table.replace(" | ", "&emsp;&emsp;| ")[:5_000]
                self.tracker.client.set_tag(self.parent, "mlflow.note.content", note)
                status = "FAILED" if summary.failed else "FINISHED"
                self.tracker.client.set_terminated(self.parent, status)
                self._remember(self.key, self.parent, status=status)

    def abandon(self, status: str) -> None:
        """End the sweep's run, and any cell's that was being logged, when the sweep stops early."""
        if self.used:
            with self._logging():
                self._end(self.key, status)

    def _end(self, key: str, status: str) -> None:
        tracker, run_id = self.tracker, self._known(key)["run_id"]
        query = (
            f"tags.`mlflow.parentRunId` = '{UUID(run_id).hex}' and attributes.status = 'RUNNING'"
        )
        for child in tracker.client.search_runs([tracker.experiment], query):
            tracker.client.set_terminated(child.info.run_id, status)
        if tracker.reopen(run_id):
            tracker.client.set_terminated(run_id, status)
        self._remember(key, run_id, status=status)
