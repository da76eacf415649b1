"""Read the data, split it, fit the preprocessing, and estimate the nuisances."""

from dataclasses import replace

from cmbrl.datasets.sources import load_dataset
from cmbrl.inputs.prepare import PREPARED, Prepared, read_rows, split_data
from cmbrl.shortcuts.nuisance import balancing_for, read_nuisances
from cmbrl.steps.job import Job
from cmbrl.utils.runtime import one_thread, resolve_device

RECORD = PREPARED


def run(job: Job) -> Prepared:
    params = job.params
    resolve_device(params.device)
    if job.dataset is None:
        dataset = load_dataset(params.data, params.seed, params.evaluation.by)
    else:
        dataset = job.dataset()
    data = split_data(dataset, params, job.backbone)
    if (table := data.dataset.nuisance) is None:
        return read_rows(data)

    labels = [str(label) for label in data.target.labels or []]
    if data.reader.fine_tuned:
        # A backbone is fine-tuned under the weights that remove the nuisances. So they are
        # estimated first, from its pretrained features.
        training, validation = data.pretrained_rows()
        nuisances, notes = read_nuisances(table, training, validation, labels, params.seed)
        with one_thread():
            weight = balancing_for(nuisances, training)(training).weight
        prepared = read_rows(data, weight)
    else:
        prepared = read_rows(data)
        training, validation = prepared.training, prepared.validation
        nuisances, notes = read_nuisances(table, training, validation, labels, params.seed)
    summary = replace(prepared.summary, notes=prepared.summary.notes + notes)
    return replace(prepared, summary=summary, nuisances=nuisances)
