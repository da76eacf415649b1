"""Write runs to MLflow, through its client. `Tracker.log` logs a finished folder's record."""

import os
import re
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
from mlflow.entities import LoggedModelOutput, Metric, Param, Run, RunTag

from cmbrl.flows import environment
from cmbrl.flows.environment import HOST, created_home, ui_address
from cmbrl.flows.packaging import packaged
from cmbrl.flows.tracking import LoggedRun, RunRecord, status_after
from cmbrl.storage.files import sha256_of

EXPERIMENT = "cmbrl"
PARENT, MODEL_TAG, KEY_TAG = "mlflow.parentRunId", "cmbrl.model", "cmbrl.key"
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
            environment.create_mlflow_store()
        self.uri = given or environment.local_mlflow_uri()
        with FileLock(created_home() / "mlflow.lock"):
            self.client = MlflowClient(self.uri)
            self.experiment = self._open_experiment()

    def log(self, record: RunRecord, parent: str | None = None, key: str = "") -> LoggedRun:
        """Log finished results under a key, which by default is their digest. It may be repeated.

        A finished run with that key and parent is kept. One that failed or was cut off is replaced.
        """
        tags = {KEY_TAG: key or record.digest()}
        if record.below_model:
            trained = self.search({MODEL_TAG: sha256_of(record.below_model / "model.json")})
            parent = trained[0].info.run_id if trained else None
        if parent:
            tags[PARENT] = parent
        for run in self.search(tags):
            if run.info.status == "FINISHED":
                return self.logged(run.info.run_id)
            self._delete(run.info.run_id)
        return self.logged(self._write(record, tags))

    def search(self, tags: Mapping[str, str]) -> list[Run]:
        """List the runs that have all those tags, the latest first."""
        query = " and ".join(f"tags.`{name}` = '{value}'" for name, value in tags.items())
        pages = [self.client.search_runs([self.experiment], query)]
        while token := pages[-1].token:
            pages.append(self.client.search_runs([self.experiment], query, page_token=token))
        return [run for page in pages for run in page]

    def start(self, name: str, tags: Mapping[str, str], seconds_ago: float = 0) -> Run:
        begun, name = _now() - int(1_000 * seconds_ago), shortened(name, MAX_NAME)
        return self.client.create_run(self.experiment, begun, as_params(tags), name)

    def add(self, run_id: str, record: RunRecord) -> None:
        """Add a record's model, parameters, metrics, curves, tags and files to a run."""
        model_id = self._log_model(run_id, record, record.model) if record.model else None
        metrics, now = flat_metrics(record.metrics), _now()
        points = [Metric(key, value, now, 0, model_id) for key, value in metrics.items()]
        for name, curve in record.curves.items():
            for point in curve:
                losses = [(key, value) for key, value in point.items() if key != "step"]
                points += [Metric(f"{name}_{k}", v, now, int(point["step"])) for k, v in losses]
        params = [Param(*pair) for pair in as_params(record.params).items()]
        tags = [RunTag(*pair) for pair in as_params(record.tags).items()]
        self.client.log_batch(run_id, points, params, tags, synchronous=True)
        if record.files:
            with tempfile.TemporaryDirectory() as scratch:
                for name, content in record.files.items():
                    Path(scratch, name).parent.mkdir(exist_ok=True)
                    Path(scratch, name).write_bytes(content)
                self.client.log_artifacts(run_id, scratch)

    def logged(self, run_id: str) -> LoggedRun:
        """Give a run's id with its link."""
        base = self.uri if self.uri.startswith("http") else ui_address("mlflow")
        base = os.environ.get("CMBRL_MLFLOW_UI") or base or f"http://{HOST}:5000"
        base = re.sub("//[^/]*@", "//", base).rstrip("/")
        return LoggedRun(run_id, base + self.page(f"runs/{run_id}"))

    def page(self, path: str = "runs") -> str:
        """Without the query, MLflow opens its view for GenAI, which lists no runs."""
        return f"/#/experiments/{self.experiment}/{path}?workflowType=machine_learning"

    def _delete(self, run_id: str) -> None:
        """Delete a run with all those below it."""
        for child in self.search({PARENT: run_id}):
            self._delete(child.info.run_id)
        self.client.delete_run(run_id)

    def _write(self, record: RunRecord, tags: Mapping[str, str]) -> str:
        """Write a run and its children. Its duration is that of the work, not of the logging."""
        run = self.start(record.name, tags, record.seconds).info
        try:
            self.add(run.run_id, record)
            for child in record.children:
                self._write(child, {PARENT: run.run_id})
        except BaseException as error:
            self.client.set_terminated(run.run_id, status_after(error))
            raise
        status = "FAILED" if "error" in record.tags else "FINISHED"
        self.client.set_terminated(run.run_id, status, run.start_time + int(1_000 * record.seconds))
        return str(run.run_id)

    def _log_model(self, run_id: str, record: RunRecord, folder: Path) -> str:
        """List it among MLflow's models under the run's name, and return its id.

        MLflow finds `runs:/RUN/model` only by the name "model" or among the run's own files, so a
        copy goes there. It refuses some characters in a name, among them the colon of a cell's.
        """
        name = shortened(re.sub(r"""[/:.%"']""", "_", record.name.replace(": ", ", ")), MAX_NAME)
        params = as_params(record.params)
        logged = self.client.create_logged_model(self.experiment, name, run_id, params=params)
        with packaged(folder, run_id, logged.model_id) as package:
            self.client.log_model_artifacts(logged.model_id, str(package))
            self.client.log_artifacts(run_id, str(package), "model")
        self.client.finalize_logged_model(logged.model_id, "READY")
        self.client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
        self.client.set_tag(run_id, MODEL_TAG, sha256_of(folder / "model.json"), synchronous=True)
        return str(logged.model_id)

    def _open_experiment(self) -> str:
        """Find or create the experiment. The project's own store keeps its files beside it."""
        name, home = os.environ.get("MLFLOW_EXPERIMENT_NAME", EXPERIMENT), created_home()
        is_served = self.uri.rstrip("/") == ui_address("mlflow")
        is_local = Path(self.uri.removeprefix("sqlite:///")).resolve() == home / "mlflow.db"
        place = (home / "artifacts" / "runs").as_uri() if is_local or is_served else None
        if found := self.client.get_experiment_by_name(name):
            if found.lifecycle_stage == "deleted":
                self.client.restore_experiment(found.experiment_id)
            location = found.artifact_location
            if not place or location == place or not location.endswith("/artifacts/runs"):
                return str(found.experiment_id)
            # The store has moved, and MLflow cannot change an experiment's folder.
            renamed = f"{name} (before move {found.experiment_id})"
            self.client.rename_experiment(found.experiment_id, renamed)
            before = Path(unquote(urlsplit(location).path)).parents[1]
            print(
                f"warning: MLflow's store has moved, and its earlier runs are now in {renamed!r}. "
                f"MLflow finds their files and models only if {before} is a link to {home}.",
                file=sys.stderr,
            )
        kind = {"mlflow.experimentKind": "custom_model_development"}
        return str(self.client.create_experiment(name, place, kind))


def _now() -> int:
    return int(time.time() * 1_000)
