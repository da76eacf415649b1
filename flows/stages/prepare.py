"""Read the data, split it, and fit the preprocessing."""

from pathlib import Path

from cmbrl.data.prepare import prepare
from cmbrl.data.sources import load_dataset
from cmbrl.flows.stages.job import Job
from cmbrl.runtime import resolve_device


def run(job: Job, out: Path) -> None:
    resolve_device(job.params.device)
    prepare(load_dataset(job.params.data, job.params.seed), job.params).save(out)
