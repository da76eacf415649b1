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
from cmbrl.report.figures import curves_figure, information_figure
from cmbrl.report.verdict import summary_lines
from cmbrl.steps.graph import STAGES
from cmbrl.steps.job import Job
from cmbrl.storage import Json, read_record

PHASES = {
    "Phase I: latents": (["train_vae"], "representation.*"),
    "Phase II: blanket": (["mi_tests", "verify"], "blanket.*"),
    "Phase III: predictor": (["train_predictor"], "predictor*"),
}
"""Each with its steps, and its files in the model."""


def conclude(job: Job, out: Path) -> None:
    """Log a job whose outputs are in `out`, and print its summary."""
    metrics = job.evaluation.metrics
    lines = [*summary_lines(metrics, job.params.method), f"Outputs: {out} (open report.html)"]
    with tolerating_outage():
        tracker = Tracker()
        run_id = tracker.start(run_name(job.params))
        tracker.log(run_id, flatten(job.evaluation.model.params), {})
        log_training(tracker, run_id, job.params, out, job.record())
        tracker.client.set_terminated(run_id)
        lines.append(f"MLflow: runs:/{run_id}/model (`cmbrl ui` shows the run)")
    print("", *(f"Note: {note}" for note in metrics["data"]["notes"]), *lines, sep="\n")


def log_training(
    tracker: Tracker, run_id: str, params: Params, out: Path, record: Json, with_model: bool = True
) -> None:
    """Log the outputs in `out` and a `Job.record`, alike for a run, a DVC stage and a cell."""
    metrics, seconds, model = record["metrics"], record["step_seconds"], out / "model"
    if with_model:  # It comes first, or MLflow would copy each metric to it.
        tracker.log_model(run_id, model)
    tracker.log(run_id, {}, {**metrics, "seconds": sum(seconds.values())})
    tracker.client.set_tag(run_id, "invariance", metrics["invariance"]["status"])
    for name in ("metrics.json", "report.html", "tests.csv"):
        tracker.client.log_artifact(run_id, str(out / name))

    def phase(name: str, curves: Mapping[str, Curve], summary: Json) -> None:
        steps, files = PHASES[name]
        with tracker.run(name, run_id) as child, tempfile.TemporaryDirectory() as scratch:
            read = {
                k: v for step in steps for k, v in STAGES[step].values(apply_method(params)).items()
            }
            tracker.log(child, read, {**summary, "seconds": sum(map(seconds.get, steps))}, curves)
            Path(scratch, "curves.png").write_bytes(curves_figure(dict(curves)))
            if "blanket" in summary:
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
