"""What MLflow gets of a finished training, with a child run for each phase, and its summary."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from cmbrl.flows.headline import other_scores, own_scores
from cmbrl.flows.run_record import RunRecord
from cmbrl.flows.tracking_process import Tracking
from cmbrl.flows.watching import run_name
from cmbrl.inputs.tables.output import as_csv
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import without_folders
from cmbrl.params.schema import Params
from cmbrl.report.answer import answer
from cmbrl.report.sharing import plots_in, without_examples, without_notes
from cmbrl.report.verdict import summary_lines
from cmbrl.steps.graph import STAGES
from cmbrl.storage.records import Json, read_record

if TYPE_CHECKING:
    from cmbrl.nn.crossfit import Curve
    from cmbrl.steps.job import Job

NOTHING_TRAINED = (
    "This phase trained no network, so it has no curve. A table's columns need no VAE."
)
PHASES = {
    1: ("Phase I: latents", ["train_vae"], "representation.*"),
    2: ("Phase II: blanket", ["mi_tests", "verify"], "blanket.*"),
    3: ("Phase III: predictor", ["train_predictor"], "predictor*"),
}
"""Each with its steps, and its files in the model."""


def conclude(job: "Job", out: Path, tracking: Tracking) -> str | None:
    """Log a job whose outputs are in `out`, print its summary, and return its link in MLflow."""
    metrics = job.evaluation.metrics
    lines = [*summary_lines(metrics, job.params.method), f"Outputs: {out} (open report.html)"]
    name = run_name(job.params, *(metrics["test"] or {}).get("per_domain", []))
    record = training_record(name, job.params, out, job.record())
    run_id, link = tracking.call(record.log) or (None, None)
    if run_id:
        lines.append(f"MLflow: runs:/{run_id}/model (`cmbrl ui` shows the run)")
    print("", *(f"Note: {note}" for note in metrics["data"]["notes"]), *lines, sep="\n")
    return link


def _latents_table(metrics: Json) -> dict[str, bytes]:
    """A run of release 0.2.0 has none."""
    latents = metrics.get("latents")
    return {"latents.csv": as_csv(pd.DataFrame(latents))} if latents else {}


def training_record(
    name: str, params: Params, out: Path, record: Json, with_model: bool = True
) -> RunRecord:
    """Describe the outputs in `out` and a `Job.record`, alike for a run, a DVC stage and a cell."""
    metrics, seconds, model = record["metrics"], record["step_seconds"], out / "model"
    params, page = apply_method(params), (out / "report.html").read_text("utf-8")
    shared = without_folders(params)
    plots, table = plots_in(page), _latents_table(metrics)

    def phase(number: int, curves: Mapping[str, "Curve"], summary: Json) -> RunRecord:
        title, steps, pattern = PHASES[number]
        spent = sum(map(seconds.get, steps))
        read = {key: shared[key] for step in steps for key in STAGES[step].values(params)}
        ids = {"curves.png": f"losses-{number}", "latents.png": "latents-plot" * (number == 1)}
        files: dict[str, bytes | Path] = {k: plots[own] for k, own in ids.items() if own in plots}
        tags = {} if files else {"mlflow.note.content": NOTHING_TRAINED}
        files |= table if number == 1 else {}
        files |= {f"model/{file.name}": file for file in model.glob(pattern) if with_model}
        return RunRecord(title, read, spent, {**summary, "seconds": spent}, curves, tags, files)

    vae, predictor = (read_record(model, name)[0] for name in ("representation", "predictor"))
    if not params.evaluation.share_examples:
        page, metrics = without_examples(page), without_notes(metrics)
    scores = own_scores(metrics)
    figures = {"blanket_size": metrics["blanket"]["size"], "seconds": sum(seconds.values())}
    figures |= other_scores(metrics) | ({} if with_model else scores)
    return RunRecord(
        name,
        shared,
        figures["seconds"],
        figures,
        tags={"verdict": answer(metrics).colour, "invariance": metrics["invariance"]["status"]},
        files={
            "metrics.json": f"{json.dumps(metrics, indent=2)}\n".encode(),
            "report.html": page.encode(),
            "tests.csv": out / "tests.csv",
            **table,
        },
        model=model if with_model else None,
        model_metrics=scores,
        children=[
            phase(
                1,
                {"vae": vae["curve"]},
                {"latents": metrics["blanket"]["candidates"], **metrics.get("recovery", {})},
            ),
            phase(2, {"tests": record["tests_curve"]}, {"blanket": metrics["blanket"]}),
            phase(3, predictor["curves"], {"invariance": metrics["invariance"]}),
        ],
    )
