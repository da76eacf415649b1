"""Write runs to MLflow, through its client. `Tracker.log` logs a finished folder's record."""

import json
import os
import re
import shutil
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment, LoggedModelOutput, Metric, Param, Run, RunTag

from cmbrl.flows import servers
from cmbrl.flows.environment import create_mlflow_store, created_home, local_mlflow_uri
from cmbrl.flows.packaging import packaged
from cmbrl.flows.tracking import LoggedRun, RunRecord
from cmbrl.storage.files import sha256_of

EXPERIMENT = "cmbrl"
PARENT, MODEL_TAG, KEY_TAG = "mlflow.parentRunId", "cmbrl.model", "cmbrl.key"
DEFAULT_UI = f"http://{servers.HOST}:5000"
TRAINING_VIEW = "workflowType=machine_learning"
"""Without it in an address, MLflow opens its view for GenAI, which lists no runs."""
MAX_NAME, MAX_VALUE = 250, 5_000
"""The characters of a run's name or a key, and of a value, that every MLflow store takes."""


def shortened(text: str, limit: int) -> str:
    """Cut out the middle of a long text, since a run's name ends with its seed and grid values."""
    text, half = text.replace("\0", " "), (limit - 1) // 2  # PostgreSQL stores no null byte.
    return text if len(text) <= limit else f"{text[:half]}…{text[-half:]}"


def as_params(values: Mapping[str, Any]) -> dict[str, str]:
    return {key[:MAX_NAME]: shortened(str(value), MAX_VALUE) for key, value in values.items()}


def flat_metrics(values: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Name nested numbers, as `test_accuracy`.

    Keys that would become one name, such as the methods a.b:C and a_b:C, each get a hash as well.
    """
    flat: dict[str, float] = {}
    names = {key: re.sub(r"[^\w-]", "_", key)[:100] for key in values}
    uses = Counter(names.values())
    for key, value in values.items():
        name = prefix + names[key]
        if uses[names[key]] > 1 and key != names[key]:
            name += f"_{zlib.crc32(key.encode()):08x}"
        if isinstance(value, Mapping):
            flat |= flat_metrics(value, f"{name}_")
        elif isinstance(value, int | float):
            flat[name] = value
    return flat


class Tracker:
    """The experiment in the store that MLFLOW_TRACKING_URI names, or else in the project's own."""

    def __init__(self, local: bool = False) -> None:
        given = None if local else os.environ.get("MLFLOW_TRACKING_URI")
        if not given:
            create_mlflow_store()
        self.uri = given or local_mlflow_uri()
        self._children: dict[str, dict[str, Run]] = {}
        with FileLock(created_home() / "mlflow.lock"):
            self.client = MlflowClient(self.uri)
            self.experiment = self._open_experiment()

    def log(self, record: RunRecord, parent: str | None = None, key: str = "") -> LoggedRun:
        """Log finished results under a key, which by default is their digest. It may be repeated.

        A finished run with that key and parent is kept. One that failed or was cut off is replaced.
        """
        key = key or record.digest()
        if record.below_model:
            trained = self.search({MODEL_TAG: sha256_of(record.below_model / "model.json")})
            parent = trained[0].info.run_id if trained else None
        known = self.children(parent) if parent else self._by_key(self.search({KEY_TAG: key}))
        if key in known and known[key].info.status != "FINISHED":
            self.delete(known.pop(key).info.run_id)
        if key not in known:
            known[key] = self.client.get_run(self._write(record, parent, {KEY_TAG: key}))
        return LoggedRun(run_id := known[key].info.run_id, self.link(run_id))

    def search(self, tags: Mapping[str, str]) -> list[Run]:
        """List the runs that have all those tags, the latest first."""
        query = " and ".join(f"tags.`{name}` = '{value}'" for name, value in tags.items())
        pages = [self.client.search_runs([self.experiment], query)]
        while token := pages[-1].token:
            pages.append(self.client.search_runs([self.experiment], query, page_token=token))
        return [run for page in pages for run in page]

    def children(self, parent: str) -> dict[str, Run]:
        """Give the runs that `log` has put below that one, by key. MLflow is asked only once."""
        if parent not in self._children:
            self._children[parent] = self._by_key(self.search({PARENT: parent}))
        return self._children[parent]

    def start(self, name: str, tags: Mapping[str, str], seconds_ago: float = 0) -> Run:
        begun, name = _now() - int(1_000 * seconds_ago), shortened(name, MAX_NAME)
        return self.client.create_run(self.experiment, begun, as_params(tags), name)

    def add(self, run_id: str, record: RunRecord) -> None:
        """Add a record's parameters, metrics, curves, tags, model and files to a run."""
        now = _now()
        points = [Metric(key, value, now, 0) for key, value in flat_metrics(record.metrics).items()]
        for name, curve in record.curves.items():
            for point in curve:
                losses = [(key, value) for key, value in point.items() if key != "step"]
                points += [Metric(f"{name}_{k}", v, now, int(point["step"])) for k, v in losses]
        params = [Param(*pair) for pair in as_params(record.params).items()]
        tags = [RunTag(*pair) for pair in as_params(record.tags).items()]
        self.client.log_batch(run_id, points, params, tags, synchronous=True)
        if record.model:
            self._log_model(run_id, record.model, record.name, record.model_metrics)
        if record.files:
            self._log_files(run_id, record.files)

    def delete(self, run_id: str) -> None:
        """Delete a run with all those below it."""
        for child in self.search({PARENT: run_id}):
            self.delete(child.info.run_id)
        self.client.delete_run(run_id)

    def link(self, run_id: str) -> str:
        base = self.uri if self.uri.startswith("http") else servers.ui_address("mlflow")
        base = os.environ.get("CMBRL_MLFLOW_UI") or base or DEFAULT_UI
        base = re.sub("//[^/]*@", "//", base).rstrip("/")
        return f"{base}/#/experiments/{self.experiment}/runs/{run_id}?{TRAINING_VIEW}"

    def runs_page(self) -> str:
        """Give the path of the experiment's list of runs."""
        return f"/#/experiments/{self.experiment}/runs?{TRAINING_VIEW}"

    @staticmethod
    def _by_key(runs: list[Run]) -> dict[str, Run]:
        return {run.data.tags[KEY_TAG]: run for run in runs if KEY_TAG in run.data.tags}

    def _write(self, record: RunRecord, parent: str | None, tags: dict[str, str]) -> str:
        """Write a run and its children. Its duration is that of the work, not of the logging."""
        run = self.start(record.name, tags | ({PARENT: parent} if parent else {}), record.seconds)
        run_id, end = run.info.run_id, run.info.start_time + int(1_000 * record.seconds)
        try:
            self.add(run_id, record)
            for child in record.children:
                self._write(child, run_id, {})
        except BaseException as error:
            self.client.set_terminated(run_id, status_after(error))
            raise
        self.client.set_terminated(run_id, "FAILED" if "error" in record.tags else "FINISHED", end)
        return str(run_id)

    def _log_files(self, run_id: str, files: Mapping[str, bytes | Path]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in files.items():
                (path := Path(scratch, name)).parent.mkdir(exist_ok=True)
                if isinstance(content, Path):
                    shutil.copy(content, path)
                else:
                    path.write_bytes(content)
            self.client.log_artifacts(run_id, scratch)

    def _log_model(self, run_id: str, folder: Path, name: str, metrics: Mapping[str, Any]) -> None:
        """List it among MLflow's models under that name, with those metrics.

        MLflow finds `runs:/RUN/model` only by the name "model" or among the run's own files, so a
        copy goes there. It refuses some characters in a name, among them the colon of a cell's.
        """
        name = shortened(re.sub(r"""[/:.%"']""", "_", name.replace(": ", ", ")), MAX_NAME)
        params = as_params(json.loads((folder / "model.json").read_bytes())["params"])
        logged = self.client.create_logged_model(self.experiment, name, run_id, params=params)
        with packaged(folder, run_id, logged.model_id) as package:
            self.client.log_model_artifacts(logged.model_id, str(package))
            self.client.log_artifacts(run_id, str(package), "model")
        self.client.finalize_logged_model(logged.model_id, "READY")
        self.client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
        values = flat_metrics(metrics).items()
        points = [Metric(key, value, _now(), 0, logged.model_id) for key, value in values]
        tag = RunTag(MODEL_TAG, sha256_of(folder / "model.json"))
        self.client.log_batch(run_id, points, tags=[tag], synchronous=True)

    def _open_experiment(self) -> str:
        """Find or create the experiment. The project's own store keeps its files beside it."""
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", EXPERIMENT)
        place = (created_home() / "artifacts" / "runs").as_uri() if self._is_local() else None
        if found := self.client.get_experiment_by_name(name):
            if found.lifecycle_stage == "deleted":
                self.client.restore_experiment(found.experiment_id)
            location = found.artifact_location
            if not place or location == place or not location.endswith("/artifacts/runs"):
                return str(found.experiment_id)
            self._retire(found)
        kind = {"mlflow.experimentKind": "custom_model_development"}
        return str(self.client.create_experiment(name, place, kind))

    def _is_local(self) -> bool:
        """Whether the address is that of the project's store, or of `cmbrl ui`, which serves it."""
        file = Path(self.uri.removeprefix("sqlite:///")).resolve()
        is_served = self.uri.rstrip("/") == servers.ui_address("mlflow")
        return is_served or file == created_home() / "mlflow.db"

    def _retire(self, experiment: Experiment) -> None:
        """Rename the experiment of a store that has moved. MLflow cannot change its folder."""
        name = f"{experiment.name} (before move {experiment.experiment_id})"
        self.client.rename_experiment(experiment.experiment_id, name)
        before = Path(unquote(urlsplit(experiment.artifact_location).path)).parents[1]
        print(
            f"warning: MLflow's store has moved, and its earlier runs are now in {name!r}. MLflow "
            f"finds their files and models only if {before} is a link to {created_home()}.",
            file=sys.stderr,
        )


def status_after(error: BaseException) -> str:
    """Give the status of a run that this error has ended."""
    return "FAILED" if isinstance(error, Exception) else "KILLED"


def _now() -> int:
    return int(time.time() * 1_000)
