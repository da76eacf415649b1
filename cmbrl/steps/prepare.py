"""Read the data, split it, fit the preprocessing, and estimate the nuisances."""

from dataclasses import replace

from cmbrl.datasets.sources import load_dataset
from cmbrl.inputs.prepare import PREPARED, Prepared, SplitData, read_rows, split_data
from cmbrl.steps.job import Job
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.rows import Rows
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
    return read_rows(data) if dataset.nuisance is None else _read_with_nuisances(data, params.seed)


def _read_with_nuisances(data: SplitData, seed: int) -> Prepared:
    """Read the rows, and estimate each nuisance from their inputs wherever it is unknown.

    A backbone is fine-tuned under the weights that remove the nuisances. So there they are
    estimated first, from its pretrained features.
    """
    from cmbrl.shortcuts.nuisance import balancing_for

    if data.reader.fine_tuned:
        training, validation = data.pretrained_rows()
        nuisances = _estimated(data, training, validation, seed)
        with one_thread():
            weight = balancing_for(nuisances, training)(training).weight
        prepared = read_rows(data, weight)
    else:
        prepared = read_rows(data)
        nuisances = _estimated(data, prepared.training, prepared.validation, seed)
    notes = [note for nuisance in nuisances for note in _notes(nuisance, data)]
    summary = replace(prepared.summary, notes=prepared.summary.notes + notes)
    return replace(prepared, summary=summary, nuisances=nuisances)


@one_thread()
def _estimated(data: SplitData, training: Rows, validation: Rows, seed: int) -> list[Nuisance]:
    from cmbrl.shortcuts.nuisance import read_nuisance
    from cmbrl.shortcuts.probe import estimate_nuisance

    assert data.dataset.nuisance is not None
    given = [
        read_nuisance(str(name), cells, training, validation, _class_names(data))
        for name, cells in data.dataset.nuisance.items()
    ]
    return [estimate_nuisance(nuisance, training, [validation], seed) for nuisance in given]


def _notes(nuisance: Nuisance, data: SplitData) -> list[str]:
    from cmbrl.shortcuts.nuisance import empty_groups

    classes = _class_names(data)
    notes = empty_groups(nuisance, data.training, classes) if classes else []
    if nuisance.probe and not nuisance.probe.is_useful:
        notes.append(
            f"The nuisance {nuisance.name!r} could not be learnt from the {nuisance.probe.known} "
            "training rows in which it is known, so the model may still lean on it. Give it for "
            "more rows."
        )
    return notes


def _class_names(data: SplitData) -> list[str]:
    return [str(label) for label in data.target.labels or []]
