"""Log a finished training to MLflow, with a child run for each phase, and say how it went."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from cmbrl.blanket.verification import Blanket
from cmbrl.flows.tracking import Tracker, tolerating_outage
from cmbrl.flows.watching import run_name
from cmbrl.nn.crossfit import Curve
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import flatten
from cmbrl.params.schema import Params
from cmbrl.report.answer import answer
from cmbrl.report.figures import curves_figure, information_figure
from cmbrl.report.verdict import summary_lines
from cmbrl.steps.graph import STAGES
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json, read_record

NOTHING_TRAINED = (
    "This phase trained no network, so it has no curve. A table's columns need no VAE."
)
PHASES = {
    "Phase I: latents": (["train_vae"], "representation.*"),
    "Phase II: blanket": (["mi_tests", "verify"], "blanket.*"),
    "Phase III: predictor": (["train_predictor"], "predictor*"),
}
"""Each with its steps, and its files in the model."""


def conclude(job: Job, out: Path) -> str | None:
    """Log a job whose outputs are in `out`, print its summary, and return its link in MLflow."""
    metrics, record, link = job.evaluation.metrics, job.record(), None
    lines = [*summary_lines(metrics, job.params.method), f"Outputs: {out} (open report.html)"]
    name = run_name(job.params, next(iter((metrics["test"] or {}).get("per_domain", [])), None))
    with tolerating_outage():
        tracker = Tracker()
        with tracker.run(name, None, sum(record["step_seconds"].values())) as run_id:
            tracker.log(run_id, flatten(job.evaluation.model.params), {})
            log_training(tracker, run_id, name, job.params, out, record)
        lines.append(f"MLflow: runs:/{run_id}/model (`cmbrl ui` shows the run)")
        link = tracker.link(run_id)
    print("", *(f"Note: {note}" for note in metrics["data"]["notes"]), *lines, sep="\n")
    return link


def _worth_logging(metrics: Json, detailed: bool = True) -> Json:
    """Leave out what would bury the rest: each domain's intervals, and its references."""
    kept = {}
    for key, value in metrics.items():
        if key == "per_domain":
            if detailed:
                kept[key] = {name: own | {"intervals": {}} for name, own in value.items()}
        elif isinstance(value, dict):
            kept[key] = _worth_logging(value, detailed and key not in ("references", "adapted"))
        else:
            kept[key] = value
    return kept


def log_training(
    tracker: Tracker,
    run_id: str,
    name: str,
    params: Params,
    out: Path,
    record: Json,
    with_model: bool = True,
) -> None:
    """Log the outputs in `out` and a `Job.record`, alike for a run, a DVC stage and a cell."""
    metrics, seconds, model = record["metrics"], record["step_seconds"], out / "model"
    rest = {**_worth_logging(metrics), "seconds": sum(seconds.values())}
    if with_model:  # The model's metrics are the run's too.
        tracker.log_model(
            run_id, model, name, {key: rest.pop(key) for key in ("validation", "test")}
        )
    tracker.log(run_id, {}, rest)
    tracker.client.set_tag(run_id, "verdict", answer(metrics).colour)
    tracker.client.set_tag(run_id, "invariance", metrics["invariance"]["status"])
    for file in ("metrics.json", "report.html", "tests.csv"):
        tracker.client.log_artifact(run_id, str(out / file))

    def phase(name: str, curves: Mapping[str, Curve], summary: Json) -> None:
        steps, files = PHASES[name]
        spent = sum(map(seconds.get, steps))
        with tracker.run(name, run_id, spent) as child, tempfile.TemporaryDirectory() as scratch:
            read = {
                k: v for step in steps for k, v in STAGES[step].values(apply_method(params)).items()
            }
            tracker.log(child, read, {**summary, "seconds": spent}, curves)
            if any(curves.values()):
                Path(scratch, "curves.png").write_bytes(curves_figure(dict(curves)))
            else:
                tracker.client.set_tag(child, "mlflow.note.content", NOTHING_TRAINED)
            if summary.get("blanket", {}).get("tests"):
                Path(scratch, "information.png").write_bytes(
                    information_figure(Blanket.load(model))
                )
            tracker.client.log_artifacts(child, scratch)
            for file in model.glob(files) if with_model else []:
                tracker.client.log_artifact(child, str(file), "model")

    first, second, third = PHASES
    vae, predictor = (read_record(model, name)[0] for name in ("representation", "predictor"))
    phase(first, {"vae": vae["curve"]}, {"latents": metrics["blanket"]["candidates"]})
    phase(second, {"tests": record["tests_curve"]}, {"blanket": metrics["blanket"]})
    phase(third, predictor["curves"], {"invariance": metrics["invariance"]})
