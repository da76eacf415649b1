"""Write runs to MLflow, under the same parameter and metric names everywhere.

This runs in the tracking process, and imports no torch.
"""

import json
import os
import re
import shutil
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import UUID

import mlflow
from filelock import FileLock
from mlflow.entities import LoggedModelOutput, Metric, Param, Run

from cmbrl.flows import packaging, servers
from cmbrl.flows.environment import created_home
from cmbrl.flows.stores import create_mlflow_store, follow_move
from cmbrl.storage.files import sha256_of

if TYPE_CHECKING:
    from cmbrl.nn.crossfit import Curve

EXPERIMENT = "cmbrl"
PARENT, MODEL_TAG = "mlflow.parentRunId", "cmbrl.model"
DEFAULT_UI = f"http://{servers.HOST}:5000"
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
    def __init__(self, local: bool = False) -> None:
        given = None if local else os.environ.get("MLFLOW_TRACKING_URI")
        self.uri = given or servers.local_mlflow_uri()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", EXPERIMENT)
        if given:
            follow_move()  # It may name the local store.
        else:
            create_mlflow_store()
        with FileLock(created_home() / "mlflow.lock"):
            self.client = mlflow.MlflowClient(self.uri)
            if found := self.client.get_experiment_by_name(name):
                if found.lifecycle_stage == "deleted":
                    self.client.restore_experiment(found.experiment_id)
                self.experiment: str = found.experiment_id
            else:
                # `cmbrl ui` serves the local store, which must work without it too.
                is_local = not given or given.rstrip("/") == servers.ui_address("mlflow")
                place = (created_home() / "artifacts" / "runs").as_uri() if is_local else None
                kind = {"mlflow.experimentKind": "custom_model_development"}
                self.experiment = self.client.create_experiment(name, place, kind)

    def warm_up(self) -> None:
        """Save an empty model, since for its first one MLflow reads every package's files."""
        with tempfile.TemporaryDirectory() as scratch:
            mlflow.pyfunc.save_model(scratch, loader_module="none", pip_requirements=["mlflow"])

    def link(self, run_id: str) -> str:
        base = self.uri if self.uri.startswith("http") else servers.ui_address("mlflow")
        base = os.environ.get("CMBRL_MLFLOW_UI") or base or DEFAULT_UI
        base = re.sub("//[^/]*@", "//", base).rstrip("/")
        return f"{base}/#/experiments/{self.experiment}/runs/{run_id}?{servers.TRAINING_VIEW}"

    def runs_page(self) -> str:
        """Give the path of the experiment's list of runs."""
        return f"/#/experiments/{self.experiment}/runs?{servers.TRAINING_VIEW}"

    def start(
        self, name: str, parent: str | None = None, seconds: float = 0, /, **tags: str
    ) -> str:
        """Start a run. Work is logged once it is done, so it may have begun `seconds` ago."""
        tags = {key: shortened(value, MAX_VALUE) for key, value in tags.items()}
        tags |= {PARENT: parent} if parent else {}
        name = shortened(name, MAX_NAME)
        begun = int(1_000 * (time.time() - seconds))
        return str(self.client.create_run(self.experiment, begun, tags, name).info.run_id)

    def run_of_model(self, folder: Path) -> str | None:
        """Find the latest run that logged the model in that folder."""
        query = f"tags.`{MODEL_TAG}` = '{sha256_of(folder / 'model.json')}'"
        found = self.client.search_runs([self.experiment], query, max_results=1)
        return found[0].info.run_id if found else None

    def exists(self, run_id: str) -> bool:
        """False if the run has been deleted."""
        query = f"attributes.run_id = '{UUID(run_id).hex}'"
        return bool(self.client.search_runs([self.experiment], query))

    def reopen(self, run_id: str, name: str) -> bool:
        if found := self.exists(run_id):
            self.client.update_run(run_id, "RUNNING", shortened(name, MAX_NAME))
        return found

    def children(self, run_id: str, *conditions: str) -> list[Run]:
        query = " and ".join([f"tags.`{PARENT}` = '{UUID(run_id).hex}'", *conditions])
        pages = [self.client.search_runs([self.experiment], query)]
        while token := pages[-1].token:
            pages.append(self.client.search_runs([self.experiment], query, page_token=token))
        return [run for page in pages for run in page]

    @contextmanager
    def ending(self, run_id: str, seconds: float) -> Iterator[None]:
        """End a run after the block. Its duration is that of the work, and not of the logging."""
        try:
            yield
        except Exception:
            with suppress(Exception):
                self.client.set_terminated(run_id, "FAILED")
            raise
        end = self.client.get_run(run_id).info.start_time + int(1_000 * seconds)
        self.client.set_terminated(run_id, end_time=end if seconds else None)

    def log_files(self, run_id: str, files: Mapping[str, bytes | Path]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in files.items():
                (path := Path(scratch, name)).parent.mkdir(exist_ok=True)
                if isinstance(content, Path):
                    shutil.copy(content, path)
                else:
                    path.write_bytes(content)
            self.client.log_artifacts(run_id, scratch)

    def log(
        self,
        run_id: str,
        params: Mapping[str, Any],
        metrics: Mapping[str, Any],
        curves: Mapping[str, "Curve"] | None = None,
    ) -> None:
        now = int(time.time() * 1_000)
        points = [Metric(key, value, now, 0) for key, value in flat_metrics(metrics).items()]
        for name, curve in (curves or {}).items():
            for point in curve:
                losses = [(key, value) for key, value in point.items() if key != "step"]
                points += [Metric(f"{name}_{k}", v, now, int(point["step"])) for k, v in losses]
        self.client.log_batch(run_id, points, [Param(*pair) for pair in as_params(params).items()])

    def log_model(
        self,
        run_id: str,
        folder: Path,
        name: str = "model",
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        """List it among MLflow's models under that name, with those metrics.

        MLflow finds `runs:/RUN/model` only by the name "model" or among the run's own files, so a
        copy goes there. It refuses some characters in a name, among them the colon of a cell's.
        """
        name = re.sub(r"""[/:.%"']""", "_", name.replace(": ", ", "))[:200]
        now = int(time.time() * 1_000)
        stored = json.loads((folder / "model.json").read_bytes())
        params = as_params(stored["params"])
        logged = self.client.create_logged_model(self.experiment, name, run_id, params=params)
        with packaging.packaged(folder, run_id, logged.model_id) as package:
            self.client.log_model_artifacts(logged.model_id, str(package))
            self.client.log_artifacts(run_id, str(package), "model")
        self.client.finalize_logged_model(logged.model_id, "READY")
        self.client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
        points = flat_metrics(metrics or {}).items()
        self.client.log_batch(run_id, [Metric(k, v, now, 0, logged.model_id) for k, v in points])
        self.client.set_tag(run_id, MODEL_TAG, sha256_of(folder / "model.json"))
