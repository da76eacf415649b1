"""Read the data, split it, and fit the preprocessing."""

from dataclasses import replace

from cmbrl.datasets.sources import load_dataset
from cmbrl.inputs.dataset import Dataset
from cmbrl.inputs.prepare import ONE_DOMAIN_WARNING, PARTS, Prepared, prepare
from cmbrl.params.parse import override
from cmbrl.steps.job import Job
from cmbrl.utils.runtime import one_thread, resolve_device

_NOT_LEARNT = (
    "The nuisance {!r} could not be learnt from the {} training rows in which it is known, so the "
    "model may still lean on it. Give it for more rows."
)
save, load = Prepared.save, Prepared.load


def run(job: Job) -> Prepared:
    params = job.params
    resolve_device(params.device)
    if job.dataset is None:
        dataset = load_dataset(params.data, params.seed, params.evaluation.by)
    else:
        dataset = job.dataset()
    if dataset.nuisance is None:
        return prepare(dataset, params, job.backbone)
    return _with_nuisances(dataset, job)


def _with_nuisances(dataset: Dataset, job: Job) -> Prepared:
    """Estimate the nuisances. A reader that learns from the labels does so under their weights."""
    from scipy.sparse import issparse

    from cmbrl.shortcuts.nuisance import balancing_for, empty_groups, encoded
    from cmbrl.shortcuts.probe import with_scores

    params = job.params
    prepared = prepare(dataset, override(params, {"images.finetune_steps": 0}), job.backbone)
    training, validation = prepared.training, prepared.validation
    labels = list(map(str, prepared.preprocessing.target.labels or []))
    assert prepared.named is not None
    with one_thread():
        given = [
            encoded(str(name), cells, training, validation, labels)
            for name, cells in prepared.named.items()
        ]
        nuisances = [with_scores(own, training, [validation], params.seed) for own in given]
    before = {}
    if params.data.text or params.images.finetune_steps or issparse(dataset.x):
        before = {part: getattr(prepared, part).x for part in PARTS}
        with one_thread():
            weight = balancing_for(nuisances, training)(training).weight
        prepared = prepare(dataset, params, job.backbone, lambda own: replace(own, weight=weight))
    notes = [note for note in prepared.summary.notes if note != ONE_DOMAIN_WARNING]
    for nuisance in nuisances:
        notes += empty_groups(nuisance, training, labels) if labels else []
        notes += (
            [_NOT_LEARNT.format(nuisance.name, nuisance.probe.known)]
            if nuisance.probe and not nuisance.probe.is_useful
            else []
        )
    summary = replace(prepared.summary, notes=notes)
    return replace(prepared, summary=summary, nuisances=nuisances, before=before, named=None)
