"""A sweep in MLflow: one parent run, a child for each cell, and below that one for each phase.

Only the sweep's tracking process logs, so workers need no tracking server. MLflow itself says which
cells it has, so one that was never logged, or was deleted, is logged by the next run of the sweep.

A sweep that has all the cells of an earlier one in its folder takes that one's parent over. Any
other gets a parent and children of its own.
"""

import hashlib
import json
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cmbrl.flows import servers
from cmbrl.flows.run_record import RunRecord
from cmbrl.flows.stores import follow_move
from cmbrl.storage.files import staged_folder, write_json

if TYPE_CHECKING:
    from cmbrl.flows.tracking import Tracker

CELL_TAG = "cmbrl.cell"


class Ledger:
    """Notes the sweep's run in its folder. What takes a tracker is for `Tracking`."""

    def __init__(self, out: Path, name: str, cells: Collection[str] = ()) -> None:
        """`cells` holds the keys of all the cells that decide the sweep's table."""
        self.name, self.cells = name, sorted(cells)
        given = os.environ.get("MLFLOW_TRACKING_URI")
        uris = [given] if given else map(servers.local_mlflow_uri, [None, *follow_move()])
        stores = [hashlib.sha256(uri.rpartition("@")[2].encode()).hexdigest()[:12] for uri in uris]
        folders = [out / "mlflow" / store for store in stores]
        folder = next((folder for folder in folders if folder.exists()), folders[0])
        digest = hashlib.sha256(repr(self.cells).encode()).hexdigest()[:20]
        self.note = folder / f"sweep-{digest}.json"

    def noted_runs(self) -> dict[str, str]:
        """Each cell's run when this sweep last ended, for when MLflow does not answer."""
        return _read(self.note).get("runs", {})

    def open(self, tracker: "Tracker") -> tuple[str, dict[str, str]]:
        """Start the sweep's run or take it up again. This comes first.

        Return its link, and the run of each cell that stands below it in full.
        """
        notes = {path: _read(path) for path in self.note.parent.glob("sweep-*.json")}
        parts = [path for path in notes if set(notes[path].get("cells", [""])) <= set(self.cells)]
        parts.sort(key=lambda path: (-len(notes[path]["cells"]), "runs" not in notes[path]))
        taken = next(
            (path for path in parts if tracker.reopen(notes[path]["run_id"], self.name)), None
        )
        run_id = notes[taken]["run_id"] if taken else tracker.start(self.name)
        _write(self.note, {"run_id": run_id, "status": "RUNNING", "cells": self.cells})
        for path in notes.keys() - {self.note}:
            if path == taken:
                path.unlink()
                continue
            status, other = notes[path]["status"], notes[path]["run_id"]
            if status == "RUNNING":  # Only one sweep runs in a folder, so it was killed.
                _end(tracker, path, "KILLED")
            if status in ("RUNNING", "KILLED") and not tracker.children(other):
                if tracker.exists(
                    other
                ):  # It was stopped before its first cell, and holds nothing.
                    tracker.client.delete_run(other)
                path.unlink()
        return tracker.link(run_id), _cell_runs(tracker, run_id)

    @property
    def _parent(self) -> str:
        return _read(self.note)["run_id"]

    def log_cell(self, key: str, record: RunRecord, tracker: "Tracker") -> tuple[str, str]:
        """Return the run's id and link. A record with the tag `error` is that of a failed cell."""
        # A run that a kill or a failure left behind is taken up again.
        if earlier := tracker.children(self._parent, f"tags.`{CELL_TAG}` = '{key}'"):
            run_id, data = earlier[0].info.run_id, earlier[0].data
            for phase in tracker.children(run_id):
                tracker.client.delete_run(phase.info.run_id)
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
        return run_id, tracker.link(run_id)

    def close(
        self, record: RunRecord, status: str, metrics: dict[str, Any], tracker: "Tracker"
    ) -> None:
        """`metrics` are added to the runs of the cells with those keys."""
        runs = _cell_runs(tracker, self._parent)
        for key in metrics.keys() & runs.keys():
            tracker.log(runs[key], {}, metrics[key])
        tracker.log(self._parent, {}, record.metrics)
        tracker.log_files(self._parent, record.files)
        for tag, value in record.tags.items():
            tracker.client.set_tag(self._parent, tag, value)
        tracker.client.set_terminated(self._parent, status)
        _write(self.note, _read(self.note) | {"status": status, "runs": runs})

    def abandon(self, status: str, tracker: "Tracker") -> None:
        """End the sweep's run, and any cell's that was being logged, when the sweep stops early."""
        _end(tracker, self.note, status)


def _read(note: Path) -> dict[str, Any]:
    return json.loads(note.read_bytes()) if note.exists() else {}


def _write(note: Path, content: dict[str, Any]) -> None:
    with staged_folder(note.parent) as new:
        write_json(new / note.name, content)


def _cell_runs(tracker: "Tracker", parent: str) -> dict[str, str]:
    runs = tracker.children(parent, "attributes.status = 'FINISHED'")
    return {run.data.tags[CELL_TAG]: run.info.run_id for run in runs if CELL_TAG in run.data.tags}


def _end(tracker: "Tracker", note: Path, status: str) -> None:
    known = _read(note)
    for child in tracker.children(known["run_id"], "attributes.status = 'RUNNING'"):
        tracker.client.set_terminated(child.info.run_id, status)
    if tracker.exists(known["run_id"]):
        tracker.client.set_terminated(known["run_id"], status)
    _write(note, known | {"status": status})
