"""Run the steps of a job as Prefect's tasks, and write their products to folders."""

from dataclasses import replace
from pathlib import Path

from cmbrl.flows.watching import Watcher
from cmbrl.learners.choice import choose_learner
from cmbrl.params.methods import apply_method
from cmbrl.steps.job import Job, module_of
from cmbrl.storage.files import staged_folder
from cmbrl.storage.ownership import run_files
from cmbrl.storage.records import write_record


def run_step(job: Job, step: str, watcher: Watcher) -> None:
    replace(job, map=watcher.map).run(step)


def check_learner(job: Job) -> None:
    """Refuse a learner that cannot work, as soon as the data has shown the task."""
    choose_learner(
        apply_method(job.params).predictor, job.product("prepare").preprocessing.target.task
    )


def save_step(job: Job, step: str, folder: Path) -> None:
    """Write a step's products, whole or not at all. Of the outputs, only our own are replaced."""
    is_last = step == "evaluate"
    with staged_folder(folder, replaces=run_files(folder) if is_last else None) as new:
        module_of(step).save(job.product(step), new)
        if not is_last:
            write_record(new, "stage", {"seconds": job.seconds_of(step)})
