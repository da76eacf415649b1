"""`cmbrl run`, and what it shares with the DVC stages and a sweep's cells.

It runs all six steps in one process, and only the outputs are ever written to disk.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from cmbrl.flows import servers
from cmbrl.flows.environment import link_artifact
from cmbrl.flows.options import params_from
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.steps.graph import STAGES
from cmbrl.steps.job import Job
from cmbrl.storage.ownership import Output


def run(args: argparse.Namespace) -> None:
    params = params_from(args)
    Output(args.out, "cmbrl run").check()
    params = _with_tags(params, args.out)
    servers.check_configured_servers()
    job = Job(params, with_baseline=True)
    unseen = job.run("prepare").test.domains  # Bad data is refused before any server starts.
    check_learner(job)
    url = servers.prefect_address() if args.prefect else servers.running_prefect()
    steps, label = list(STAGES)[1:], run_name(params, *unseen)
    flow_run = run_steps(job, steps, args.out, url, "cmbrl run", label)
    conclude(job, args.out, url, flow_run)


def _with_tags(params: Params, out: Path) -> Params:
    """A latent's bare name means the one in the report that this run replaces, if there is one."""
    if not (params.data.nuisance and (out / "metrics.json").is_file()):
        return params
    latents = json.loads((out / "metrics.json").read_bytes()).get("latents", [])
    tagged = {own["name"]: own["strike"] for own in latents if own["strike"]}
    names = [tagged.get(name.strip().lower(), name) for name in params.data.nuisance]
    return override(params, {"data.nuisance": names})


def run_name(params: Params, *domains: str) -> str:
    unseen = " and ".join(domains or params.data.test_domains)
    name = f"{params.method} on {Path(params.data.source).name}, seed {params.seed}"
    return f"{unseen}: {name}" if unseen else name


def run_steps(
    job: Job, steps: Sequence[str], out: Path, url: str | None, flow: str, label: str
) -> str | None:
    """Run those steps and save the last. With a Prefect server, return the id of that flow run."""

    def run_and_save(run_step: Callable[[Job, str], object]) -> None:
        for step in steps:
            run_step(job, step)
        save_step(job, steps[-1], out)

    if url is None:
        run_and_save(Job.run)
        return None
    from cmbrl.flows import prefect  # It takes seconds to import.

    work = prefect.RunOnce(lambda: run_and_save(prefect.run_step))
    prefect.run_as_flow(url, flow, label, work, job.params.workers)
    return work.flow_run


def check_learner(job: Job) -> None:
    """Refuse a learner or a threshold that cannot work, as soon as the data has shown the task."""
    from cmbrl.adaptation.threshold import Goal
    from cmbrl.predictor.tuning import choose_learner

    target = job.product("prepare").preprocessing.target
    choose_learner(apply_method(job.params).predictor, target.task)
    Goal.in_params(job.params.evaluation, target)


def output_of(step: str, folder: Path) -> Output:
    """The last stage writes what `cmbrl run` does, into a folder that also holds the others'."""
    return Output(folder, "cmbrl run" if step == "evaluate" else "cmbrl stage", exclusive=False)


def save_step(job: Job, step: str, folder: Path) -> None:
    """Write a step's products, whole or not at all."""
    with output_of(step, folder).writing() as new:
        job.save(step, new)


def conclude(job: Job, out: Path, url: str | None, flow_run: str | None) -> str | None:
    """Print the summary of a job whose outputs are in `out`, log them, and return their link."""
    # Only the last of the DVC stages needs these.
    from cmbrl.flows.tracking import log_run, record_of, training_record
    from cmbrl.report.run_summary import summary_lines

    metrics = job.evaluation.metrics
    notes = [f"Note: {note}" for note in metrics["data"]["notes"]]
    print("", *notes, *summary_lines(metrics, job.params.method), sep="\n")
    print(f"Outputs: {out} (open report.html)", flush=True)
    name = run_name(job.params, *(metrics["test"] or {}).get("per_domain", []))
    if not (logged := log_run(training_record(name, job.params, out, record_of(job)))):
        return None
    print(f"MLflow: runs:/{logged.id}/model (`cmbrl ui` shows the run)")
    if url and flow_run:
        from cmbrl.flows.prefect import publish

        publish(url, flow_run, **link_artifact("run", logged.link))
    return logged.link
