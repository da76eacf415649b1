"""Run the steps of a job as Prefect's tasks, and write their products to folders."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from cmbrl.flows.sharing import reading_data
from cmbrl.flows.stages.dvc_file import output_of
from cmbrl.flows.watching import Watcher
from cmbrl.params.methods import apply_method
from cmbrl.steps.job import Job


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
