"""A sweep in MLflow: one parent run, a child for each cell, and below that one for each phase.

Only the sweep's tracking process logs, so workers need no tracking server. A cell that could not be
logged is logged by the next run of the sweep.

Sweeps into one folder that differ in their cells have a parent each, so no table replaces another.
A cell that they share is logged once, and stands below the sweep that ran last.
"""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import UUID

from cmbrl.flows import servers
from cmbrl.flows.run_record import RunRecord
from cmbrl.flows.stores import follow_move
from cmbrl.storage.files import staged_folder, write_json

if TYPE_CHECKING:
    from cmbrl.flows.tracking import Tracker

CELL_TAG = "cmbrl.cell"


class Ledger:
    """Notes in the sweep's folder what is logged. What takes a tracker is for `Tracking`."""

    def __init__(self, out: Path, name: str, identity: str = "") -> None:
        """`identity` holds all that decides the sweep's table."""
        self.name, self.key = name, f"sweep-{hashlib.sha256(identity.encode()).hexdigest()[:20]}"
        given = os.environ.get("MLFLOW_TRACKING_URI")
        uris = [given] if given else map(servers.local_mlflow_uri, [None, *follow_move()])
        stores = [hashlib.sha256(uri.rpartition("@")[2].encode()).hexdigest()[:12] for uri in uris]
        folders = [out / "mlflow" / store for store in stores]
        self.folder = next((folder for folder in folders if folder.exists()), folders[0])

    def _known(self, key: str) -> dict[str, Any]:
        path = self.folder / f"{key}.json"
        return json.loads(path.read_bytes()) if path.exists() else {}

    def _remember(self, key: str, run_id: str, **more: str) -> None:
        with staged_folder(self.folder) as new:
            write_json(new / f"{key}.json", {"run_id": run_id, **more})

    @property
    def status(self) -> str | None:
        return self._known(self.key).get("status")

    def run_of(self, key: str) -> str | None:
        """Look up the run of a cell's key, if it is logged in full below this sweep."""
        known = self._known(key)
        return known["run_id"] if known.get("sweep") == self.key else None

    def open(self, tracker: "Tracker") -> str:
        """Start the sweep's run or take it up again, and return its link. This comes first."""
        # Only one sweep runs in a folder, so any other that is still open was killed.
        for other in (file.stem for file in self.folder.glob("sweep-*.json")):
            if other != self.key and self._known(other)["status"] == "RUNNING":
                self._end(tracker, other, "KILLED")
        run_id = self._known(self.key).get("run_id")
        if run_id is None or not tracker.reopen(run_id):
            run_id = tracker.start(self.name)
        self._remember(self.key, run_id, status="RUNNING")
        return tracker.link(run_id)

    @property
    def _parent(self) -> str:
        return self._known(self.key)["run_id"]

    def adopt(self, key: str, tracker: "Tracker") -> str | None:
        """Put a cell that another sweep logged below this one, if its run still exists."""
        if (run_id := self._known(key).get("run_id")) and tracker.exists(run_id):
            tracker.client.set_tag(run_id, "mlflow.parentRunId", self._parent)
            self._remember(key, run_id, sweep=self.key)
        return self.run_of(key)

    def log_cell(self, key: str, record: RunRecord, tracker: "Tracker") -> tuple[str, str]:
        """Return the run's id and link. A record with the tag `error` is that of a failed cell."""
        # A run that a kill or a failure left behind is taken up again.
        query = f"tags.`{CELL_TAG}` = '{key}' and tags.`mlflow.parentRunId` = '{self._parent}'"
        if earlier := tracker.client.search_runs([tracker.experiment], query, max_results=1):
            run_id, data = earlier[0].info.run_id, earlier[0].data
            tracker.delete_children(run_id)
            if "error" in data.tags:
                tracker.client.delete_tag(run_id, "error")
            for tag, value in record.tags.items():
                tracker.client.set_tag(run_id, tag, value)
            record = replace(record, params={}) if data.params else record
        else:
            tags = {**record.tags, CELL_TAG: key}
            run_id = tracker.start(record.name, self._parent, record.seconds, **tags)
        if "error" in record.tags:
            tracker.log(run_id, record.params, {})
            tracker.client.set_terminated(run_id, "FAILED")
        else:
            record.complete(tracker, run_id)
            self._remember(key, run_id, sweep=self.key)
        return run_id, tracker.link(run_id)

    def log_metrics(self, metrics: dict[str, dict[str, Any]], tracker: "Tracker") -> None:
        """Add metrics to the runs of the cells with those keys."""
        for key, own in metrics.items():
            if run_id := self.run_of(key):
                tracker.log(run_id, {}, own)

    def close(self, record: RunRecord, status: str, tracker: "Tracker") -> None:
        tracker.log(self._parent, {}, record.metrics)
        tracker.log_files(self._parent, record.files)
        for tag, value in record.tags.items():
            tracker.client.set_tag(self._parent, tag, value)
        tracker.client.set_terminated(self._parent, status)
        self._remember(self.key, self._parent, status=status)

    def abandon(self, status: str, tracker: "Tracker") -> None:
        """End the sweep's run, and any cell's that was being logged, when the sweep stops early."""
        self._end(tracker, self.key, status)

    def _end(self, tracker: "Tracker", key: str, status: str) -> None:
        run_id = self._known(key)["run_id"]
        query = (
            f"tags.`mlflow.parentRunId` = '{UUID(run_id).hex}' and attributes.status = 'RUNNING'"
        )
        for child in tracker.client.search_runs([tracker.experiment], query):
            tracker.client.set_terminated(child.info.run_id, status)
        if tracker.reopen(run_id):
            tracker.client.set_terminated(run_id, status)
        self._remember(key, run_id, status=status)
