"""`cmbrl run`, and what it shares with the DVC stages and a sweep's cells.

It runs all six steps in one process, and only the outputs are ever written to disk.
"""

import argparse
import json
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from cmbrl.flows import servers
from cmbrl.flows.dvc import output_of
from cmbrl.flows.options import params_from
from cmbrl.flows.sharing import reading_data
from cmbrl.flows.watching import Watcher, as_flow, run_name
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.steps.graph import STAGES
from cmbrl.steps.job import Job
from cmbrl.storage.ownership import Output
from cmbrl.storage.records import Json


def run(args: argparse.Namespace) -> None:
    params = params_from(args)
    Output(args.out, "cmbrl run").check()
    params = _with_tags(params, args.out)
    servers.check_configured_servers()
    job = Job(params, with_baseline=True)
    unseen = job.run("prepare").test.domains  # Bad data is refused before any server starts.
    check_learner(job)

    def work(watcher: Watcher) -> Watcher:
        for name in list(STAGES)[1:]:
            watcher.step(name, partial(run_step, job, name, watcher))
        save_step(job, "evaluate", args.out)
        return watcher

    url = servers.prefect_address()() if args.prefect else servers.running_prefect()
    watcher = as_flow(url, "cmbrl run", run_name(params, *unseen), work, params.workers)
    conclude(job, args.out, watcher)


def _with_tags(params: Params, out: Path) -> Params:
    """A latent's bare name means the one in the report that this run replaces, if there is one."""
    if not (params.data.nuisance and (out / "metrics.json").is_file()):
        return params
    latents = json.loads((out / "metrics.json").read_bytes()).get("latents", [])
    tagged = {own["name"]: own["strike"] for own in latents if own["strike"]}
    names = [tagged.get(name.strip().lower(), name) for name in params.data.nuisance]
    return override(params, {"data.nuisance": names})


def run_step(job: Job, step: str, watcher: Watcher) -> None:
    with reading_data() if step == "prepare" else nullcontext():
        replace(job, map=watcher.map).run(step)


def check_learner(job: Job) -> None:
    """Refuse a learner or a threshold that cannot work, as soon as the data has shown the task."""
    from cmbrl.adaptation.threshold import Goal
    from cmbrl.predictor.choice import choose_learner

    target = job.product("prepare").preprocessing.target
    choose_learner(apply_method(job.params).predictor, target.task)
    Goal.in_params(job.params.evaluation, target)


def save_step(job: Job, step: str, folder: Path) -> None:
    """Write a step's products, whole or not at all."""
    with output_of(step, folder).writing() as new:
        job.save(step, new)


def record_of(job: Job) -> Json:
    """Gather what MLflow gets of a finished job, beside the files of its outputs."""
    model = job.evaluation.model
    vae, predictor = model.representation.training_curve(), model.predictor.curves
    return job.record() | {"vae_curve": vae, "predictor_curves": predictor}


def conclude(job: Job, out: Path, watcher: Watcher) -> str | None:
    """Print the summary of a job whose outputs are in `out`, log them, and return their link."""
    # Only the last of the DVC stages needs these.
    from cmbrl.flows.tracking import log_run, training_record
    from cmbrl.report.run_summary import summary_lines

    metrics = job.evaluation.metrics
    notes = [f"Note: {note}" for note in metrics["data"]["notes"]]
    print("", *notes, *summary_lines(metrics, job.params.method), sep="\n")
    print(f"Outputs: {out} (open report.html)", flush=True)
    name = run_name(job.params, *(metrics["test"] or {}).get("per_domain", []))
    if not (logged := log_run(training_record(name, job.params, out, record_of(job)))):
        return None
    print(f"MLflow: runs:/{logged.id}/model (`cmbrl ui` shows the run)")
    watcher.link("run", logged.link)
    return logged.link
