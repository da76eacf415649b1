"""Compute one cell, and any shared step that no other cell has computed yet."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from filelock import FileLock

from cmbrl.datasets.sources import load_dataset
from cmbrl.errors import InputError
from cmbrl.evaluation.references import References, fit_references
from cmbrl.evaluation.scores import Scorer
from cmbrl.flows.stages.running import run_step, save_step
from cmbrl.flows.sweep.cell import Cell, code_digest, source_digest
from cmbrl.flows.watching import Watcher
from cmbrl.inputs.dataset import Dataset
from cmbrl.inputs.digest import digest_of
from cmbrl.inputs.labels import domain_names
from cmbrl.inputs.prepare import Prepared
from cmbrl.params.methods import apply_method
from cmbrl.steps.cache import SHARED_STAGES
from cmbrl.steps.evaluate import Evaluation
from cmbrl.steps.graph import STAGES
from cmbrl.steps.job import Job
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.storage.records import write_record
from cmbrl.utils.outputs import as_array

_digest_when_imported = cache(source_digest)
"""A process keeps the code that it first imported, whatever then happens to the files."""


def compute(cell: Cell, watcher: Watcher) -> None:
    if cell.code != code_digest():
        raise InputError("This worker has another version of cmbrl than the sweep's.")
    for name, digest in cell.sources.items():
        if digest != _digest_when_imported(name):
            raise InputError(
                f"This worker has another version of the code of {name}. Update it, or restart it."
            )
    if not cell.out.is_dir():
        raise InputError(f"This worker does not see {cell.out}. Workers must share that folder.")
    job = _job(cell)
    for stage in SHARED_STAGES:
        watcher.step(stage, partial(_fill, cell, job, stage, watcher))
    cell.cache.create(cell.folder, partial(_finish, cell, job, watcher))


def compute_stage(cell: Cell, stage: str, watcher: Watcher) -> None:
    _fill(cell, _job(cell), stage, watcher)


def _job(cell: Cell) -> Job:
    return cell.cache.attach(Job(apply_method(cell.params), partial(_dataset, cell)))


def _fill(cell: Cell, job: Job, stage: str, watcher: Watcher) -> None:
    def run(job: Job, stage: str) -> None:
        # The first cell fills the feature cache, and the others wait for it.
        extracts = stage == "prepare" and cell.extracts and not cell.params.images.finetune_steps
        with FileLock(cell.cache.root / "features.lock") if extracts else nullcontext():
            run_step(job, stage, watcher)

    cell.cache.fill(job, stage, run)


def _dataset(cell: Cell) -> Dataset:
    dataset = load_dataset(cell.params.data, cell.params.seed, cell.params.evaluation.by)
    if cell.data != digest_of(dataset):
        raise InputError("The data has changed since the sweep began, or differs on this worker.")
    if cell.excluded is None:
        return dataset
    return dataset.subset((domain_names(dataset) != cell.excluded).nonzero()[0])


def _finish(cell: Cell, job: Job, watcher: Watcher, folder: Path) -> None:
    """Run the remaining steps. A cell that only serves a choice keeps its scores alone."""
    if cell.excluded is None:
        job = replace(job, references=partial(_references, cell))
    for step in STAGES:
        if step not in SHARED_STAGES:
            watcher.step(step, partial(run_step, job, step, watcher))
    if cell.excluded is None:
        save_step(job, "evaluate", folder)
        cell.cache.link_backbone(folder / "model")
        _save_unseen(job.evaluation, folder)
    record, params = job.record(), STAGES["evaluate"].values(cell.params)
    seconds = sum(record["step_seconds"].values())
    write_record(folder, "cell", {"params": params, **record, "seconds": seconds})


def _references(cell: Cell, prepared: Prepared, seed: int, refit: bool) -> References:
    """Fit them once for all the cells that have the same rows."""

    def work(new: Path) -> None:
        save_parts(new, "references", references=fit_references(prepared, seed, refit))

    rows = cell.stage_folder("prepare")
    cell.cache.create(folder := rows.with_name(f"references-{rows.name}-{refit:d}"), work)
    return load_parts(folder, "references", [References])["references"]


def _save_unseen(evaluation: Evaluation, folder: Path) -> None:
    """Keep the outputs on the unseen rows, which the sweep's page pairs between methods."""
    scorer = Scorer(evaluation.prepared.test, evaluation.model.preprocessing.target)
    references = evaluation.references.outputs if evaluation.references else {}
    parts = {"y": scorer.y, "group": scorer.group, "unit": scorer.unit}
    parts |= {"weight": scorer.weight, "threshold": evaluation.model.threshold}
    parts["references"] = {name: outputs["test"] for name, outputs in references.items()}
    save_parts(folder, "unseen", output=as_array(evaluation.outputs["test"]), **parts)
