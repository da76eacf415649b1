"""What MLflow gets of a finished folder. MLflow itself is imported only once there is one."""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from cmbrl.io.files import as_csv
from cmbrl.nn.training import Curve
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import without_folders
from cmbrl.params.schema import Params
from cmbrl.report.run_verdict import FIRST_CONCEPTS, run_verdict
from cmbrl.report.sharing import plots_in, shareable_metrics, shareable_page
from cmbrl.report.wording import concepts_with_shares
from cmbrl.steps.graph import STAGES
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json

DESCRIPTION = "mlflow.note.content"
"""The tag that MLflow shows as a run's description."""
SCORES = (
    *("accuracy", "balanced_accuracy", "auroc", "average_precision", "brier", "log_loss"),
    *("sensitivity", "specificity", "rmse", "r2", "mae"),
    *("worst_group_accuracy", "worst_group_mae"),
)
"""The metrics that people sort by. metrics.json has the rest."""
ON_UNSEEN_ROWS = ("calibration_slope", "mean_error", "coverage", "rows")
WITH_INTERVALS = ("accuracy", "auroc", "rmse", "r2")
COMPARED = ("accuracy", "r2")
PHASES = {
    1: ("Phase I: latents", ["train_vae"], "representation.*"),
    2: ("Phase II: blanket", ["mi_tests", "verify"], "blanket.*"),
    3: ("Phase III: predictor", ["train_predictor"], "predictor*"),
}
"""Each with its steps, and its files in the model."""
NOTHING_TRAINED = (
    "This phase trained no network, so it has no curve. A table's columns need no VAE."
)


@dataclass(frozen=True)
class RunRecord:
    """All that one MLflow run holds."""

    name: str
    params: Mapping[str, Any]
    seconds: float = 0
    """How long the work took. It is logged once it is done."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    curves: Mapping[str, Curve] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    """With the tag `error`, the run has failed."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    model: Path | None = None
    """It is listed with the run's metrics."""
    children: Sequence["RunRecord"] = ()
    below_model: Path | None = None
    """A model, whose run is to be this one's parent."""

    def digest(self) -> str:
        """Hash what tells these results from others. The time that they took does not count."""
        folders = filter(None, (self.model, self.below_model))
        parts = [repr((self.name, self.params)).encode(), *self.files.values()]
        parts += [(folder / "model.json").read_bytes() for folder in folders]
        return hashlib.sha256(b"".join(parts)).hexdigest()[:20]


class LoggedRun(NamedTuple):
    id: str
    link: str


@contextmanager
def warning_on_failure() -> Iterator[None]:
    """Results are on disk before they are logged, so a failure to log costs only a warning."""
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        print(f"warning: The results are saved, but not in MLflow: {reason}", file=sys.stderr)


def status_after(error: BaseException) -> str:
    """Give the status of a run that this error has ended."""
    return "FAILED" if isinstance(error, Exception) else "KILLED"


def log_run(record: RunRecord) -> LoggedRun | None:
    """Log a command's results, unless MLflow has them. None if that fails."""
    with warning_on_failure():
        from cmbrl.flows.mlflow import Tracker

        return Tracker().log(record)
    return None


def as_json(content: Json) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()


def record_of(job: Job) -> Json:
    """Gather what MLflow gets of a finished job, beside the files of its outputs."""
    model = job.evaluation.model
    vae, predictor = model.representation.training_curve(), model.predictor.curves
    return job.record() | {"vae_curve": vae, "predictor_curves": predictor}


def training_record(
    name: str, params: Params, folder: Path, job: Json, with_model: bool = True
) -> RunRecord:
    """Describe the finished folder of a run, of `dvc repro` or of a cell, with its `record_of`."""
    metrics, seconds, model = job["metrics"], job["step_seconds"], folder / "model"
    params, page = apply_method(params), (folder / "report.html").read_text("utf-8")
    shared_params, plots = without_folders(params), plots_in(page)
    latents = metrics.get("latents")
    table = {"latents.csv": as_csv(pd.DataFrame(latents))} if latents else {}

    def phase(number: int, curves: Mapping[str, Curve], summary: Json) -> RunRecord:
        title, steps, pattern = PHASES[number]
        spent = sum(map(seconds.get, steps))
        read = {key: shared_params[key] for step in steps for key in STAGES[step].values(params)}
        ids = {"curves.png": f"losses-{number}", "latents.png": "latents-plot" * (number == 1)}
        files = {file: plots[own] for file, own in ids.items() if own in plots}
        tags = {} if files else {DESCRIPTION: NOTHING_TRAINED}
        files |= table if number == 1 else {}
        files |= {
            f"model/{own.name}": own.read_bytes() for own in model.glob(pattern) if with_model
        }
        return RunRecord(title, read, spent, {**summary, "seconds": spent}, curves, tags, files)

    tags = {"verdict": run_verdict(metrics).colour, "invariance": metrics["invariance"]["status"]}
    if not params.evaluation.share_examples:
        page, metrics = shareable_page(page), shareable_metrics(metrics)
    files = table | {"metrics.json": as_json(metrics), "report.html": page.encode()}
    reliance_files, reliance_tags = reliance_record(metrics)
    files, tags = files | reliance_files, tags | reliance_tags
    files["tests.csv"] = (folder / "tests.csv").read_bytes()
    figures = {"blanket_size": metrics["blanket"]["size"], "seconds": sum(seconds.values())}
    figures |= own_scores(metrics) | _pick(metrics, "reliance_unexplained")
    others = {f"references_{name}": own for name, own in metrics.get("references", {}).items()}
    others |= {name: metrics.get(name) for name in ("baseline", "adapted")}
    figures |= {
        f"{name}_test": _pick(own["test"], *COMPARED) for name, own in others.items() if own
    }
    found = {"latents": metrics["blanket"]["candidates"], **metrics.get("recovery", {})}
    phases = [
        phase(1, {"vae": job["vae_curve"]}, found),
        phase(2, {"tests": job["tests_curve"]}, {"blanket": metrics["blanket"]}),
        phase(3, job["predictor_curves"], {"invariance": metrics["invariance"]}),
    ]
    run = RunRecord(name, shared_params, figures["seconds"], figures, tags=tags, files=files)
    return replace(run, model=model if with_model else None, children=phases)


def reliance_record(metrics: Json) -> tuple[dict[str, bytes], dict[str, str]]:
    """Give the file and the tag that say what a model relies on."""
    if not (reliance := metrics.get("reliance")):
        return {}, {}
    first = concepts_with_shares(reliance[:FIRST_CONCEPTS])
    return {"reliance.csv": as_csv(pd.DataFrame(reliance))}, {"relies_on": first}


def own_scores(metrics: Json) -> Json:
    """Choose the model's scores, by split."""
    test = _pick(metrics.get("test"), *SCORES, *ON_UNSEEN_ROWS)
    for name, ends in _pick(test and metrics["test"]["intervals"], *WITH_INTERVALS).items():
        test |= dict(zip((f"{name}_low", f"{name}_high"), ends or (), strict=False))
    return {"validation": _pick(metrics.get("validation"), *SCORES), "test": test}


def _pick(scores: Json | None, *names: str) -> Json:
    return {name: scores[name] for name in names if scores and name in scores}
