"""Read the data, split it, and fit the preprocessing."""

from cmbrl.datasets.sources import load_dataset
from cmbrl.inputs.prepare import Prepared, prepare
from cmbrl.steps.job import Job
from cmbrl.utils.runtime import resolve_device

save, load = Prepared.save, Prepared.load


def run(job: Job) -> Prepared:
    resolve_device(job.params.device)
    dataset = job.dataset() if job.dataset else load_dataset(job.params.data, job.params.seed)
    return prepare(dataset, job.params, job.backbone)
