"""Write runs to MLflow, under the same parameter and metric names everywhere."""

import os
import re
import sys
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import UUID

import mlflow
from filelock import FileLock
from mlflow.entities import Metric, Param

from cmbrl.flows import packaging, servers
from cmbrl.flows.environment import created_home
from cmbrl.flows.stores import create_mlflow_store, follow_move
from cmbrl.nn.crossfit import Curve

EXPERIMENT = "cmbrl"
DEFAULT_UI = f"http://{servers.HOST}:5000"


def flat_metrics(values: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Name the numbers of metrics.json, as `test_accuracy` or `test_per_domain_東京_accuracy`.

    Keys that would become one name, such as the domains A+ and A*, each get a hash as well.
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
    def __init__(self) -> None:
        given = os.environ.get("MLFLOW_TRACKING_URI")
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
                place = None if given else (created_home() / "artifacts" / "runs").as_uri()
                kind = {"mlflow.experimentKind": "custom_model_development"}
                self.experiment = self.client.create_experiment(name, place, kind)

    def link(self, run_id: str) -> str:
        base = self.uri if self.uri.startswith("http") else servers.ui_address("mlflow")
        base = os.environ.get("CMBRL_MLFLOW_UI") or base or DEFAULT_UI
        base = re.sub("//[^/]*@", "//", base).rstrip("/")
        return f"{base}/#/experiments/{self.experiment}/runs/{run_id}"

    def start(self, name: str, parent: str | None = None, **tags: str) -> str:
        tags |= {"mlflow.parentRunId": parent} if parent else {}
        return str(self.client.create_run(self.experiment, tags=tags, run_name=name).info.run_id)

    def reopen(self, run_id: str) -> bool:
        """False if the run has been deleted."""
        query = f"attributes.run_id = '{UUID(run_id).hex}'"
        if found := bool(self.client.search_runs([self.experiment], query)):
            self.client.update_run(run_id, "RUNNING")
        return found

    def delete_children(self, run_id: str) -> None:
        query = f"tags.`mlflow.parentRunId` = '{UUID(run_id).hex}'"
        for child in self.client.search_runs([self.experiment], query):
            self.client.delete_run(child.info.run_id)

    @contextmanager
    def run(self, name: str, parent: str | None = None, **tags: str) -> Iterator[str]:
        run_id = self.start(name, parent, **tags)
        yield run_id
        self.client.set_terminated(run_id)

    def log(
        self,
        run_id: str,
        params: Mapping[str, Any],
        metrics: Mapping[str, Any],
        curves: Mapping[str, Curve] | None = None,
    ) -> None:
        now = int(time.time() * 1_000)
        points = [Metric(key, value, now, 0) for key, value in flat_metrics(metrics).items()]
        for name, curve in (curves or {}).items():
            for point in curve:
                losses = [(key, value) for key, value in point.items() if key != "step"]
                points += [Metric(f"{name}_{k}", v, now, int(point["step"])) for k, v in losses]
        self.client.log_batch(run_id, points, [Param(k, str(v)) for k, v in params.items()])

    def log_model(self, run_id: str, folder: Path) -> None:
        """Log it as `runs:/RUN/model`, which can be served and registered."""
        mlflow.set_tracking_uri(self.uri)
        with mlflow.start_run(run_id, self.experiment):
            packaging.log_model(folder)
        self.client.update_run(run_id, "RUNNING")


@contextmanager
def tolerating_outage() -> Iterator[None]:
    """Results are on disk before they are logged, so a failure to log costs only a warning."""
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        print(f"warning: The results are saved, but not in MLflow: {reason}", file=sys.stderr)
