"""End a reproduction: log it as one MLflow run with a child per phase, and say how it went."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from cmbrl.blanket.screening import Screening
from cmbrl.flows.stages.graph import STAGES
from cmbrl.flows.stages.job import Job
from cmbrl.flows.tracking import Tracker, tolerating_outage
from cmbrl.flows.watching import run_name
from cmbrl.model import Model
from cmbrl.nn.crossfit import Curve
from cmbrl.params.parse import flatten
from cmbrl.report.figures import curves_figure, information_figure
from cmbrl.report.verdict import summary_lines
from cmbrl.storage import Json


def conclude(job: Job) -> None:
    out = job.folders["evaluate"]
    metrics = json.loads((out / "metrics.json").read_bytes())
    lines = [*summary_lines(metrics, job.params.method), f"Outputs: {out} (open report.html)"]
    with tolerating_outage():
        run_id = _log(job, metrics)
        lines.append(f"MLflow: runs:/{run_id}/model (`cmbrl ui` shows the run)")
    print("", *(f"Note: {note}" for note in metrics["data"]["notes"]), *lines, sep="\n")


def _log(job: Job, metrics: Json) -> str:
    """Everything is read from the stages' folders, so a partial rerun logs a whole run too."""
    out, tracker = job.folders["evaluate"], Tracker()
    model = Model.load(out / "model")
    parent = tracker.start(run_name(job.params), invariance=model.predictor.status)
    seconds = {name: job.seconds(name) for name in STAGES["evaluate"].needs}
    tracker.log(parent, flatten(model.params), {**metrics, "seconds": sum(seconds.values())})
    for name in ("metrics.json", "report.html", "tests.csv"):
        tracker.client.log_artifact(parent, str(out / name))

    def phase(name: str, stages: list[str], curves: Mapping[str, Curve], summary: Json) -> None:
        with tracker.run(name, parent) as child, tempfile.TemporaryDirectory() as scratch:
            params = {k: v for stage in stages for k, v in STAGES[stage].values(job.params).items()}
            tracker.log(
                child, params, {**summary, "seconds": sum(seconds[s] for s in stages)}, curves
            )
            Path(scratch, "curves.png").write_bytes(curves_figure(dict(curves)))
            if "blanket" in summary:
                Path(scratch, "information.png").write_bytes(information_figure(model))
            tracker.client.log_artifacts(child, scratch)
            for file in (file for stage in stages for file in job.folders[stage].iterdir()):
                # Latents are a row each of the user's data, which is not the tracker's to keep.
                if file.stem not in ("latents", "stage"):
                    tracker.client.log_artifact(child, str(file), "model")

    vae, tests = model.representation.curve, Screening.load(job.folders["mi_tests"]).curve
    phase("Phase I: latents", ["train_vae"], {"vae": vae}, {"latents": model.blanket.latents})
    phase(
        "Phase II: blanket",
        ["mi_tests", "verify"],
        {"tests": tests},
        {"blanket": metrics["blanket"]},
    )
    invariance = {"invariance": metrics["invariance"]}
    phase("Phase III: predictor", ["train_predictor"], model.predictor.curves, invariance)
    tracker.log_model(parent, out / "model")
    return parent
