"""Read the data, split it, and fit the preprocessing."""

from pathlib import Path

from cmbrl.data.digest import digest_of
from cmbrl.data.prepare import prepare
from cmbrl.data.sources import load_dataset
from cmbrl.errors import InputError
from cmbrl.flows.stages.job import Job
from cmbrl.runtime import resolve_device


def run(job: Job, out: Path) -> None:
    resolve_device(job.params.device)
    dataset = load_dataset(job.params.data, job.params.seed)
    if job.digest is not None and job.digest != digest_of(dataset):
        raise InputError("The data has changed since the sweep began, or differs on this worker.")
    prepare(dataset, job.params).save(out)
