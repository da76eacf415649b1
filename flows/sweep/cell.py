"""A cell is one training of a sweep: one unseen domain, method, seed and point of the grid.

Its folder, and those of the steps that it shares with other cells, are named by a key that covers
the data's content, the code and the parameters that are read. So any change gets a new folder.
"""

import hashlib
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path

from filelock import FileLock

import cmbrl
from cmbrl.datasets.sources import load_dataset
from cmbrl.errors import InputError
from cmbrl.evaluation.references import References, fit_references
from cmbrl.evaluation.scores import Predictions
from cmbrl.flows.prefect import run_step
from cmbrl.flows.sharing import file_names_only
from cmbrl.flows.tracking import record_of
from cmbrl.flows.training import save_step
from cmbrl.inputs.dataset import Dataset
from cmbrl.inputs.hashing import digest_of
from cmbrl.inputs.prepare import Prepared
from cmbrl.inputs.splits import domain_names
from cmbrl.params.methods import apply_method
from cmbrl.params.schema import Params
from cmbrl.report.sharing import small_splits
from cmbrl.steps.cache import SHARED_STAGES, StepCache
from cmbrl.steps.evaluate import Evaluation
from cmbrl.steps.graph import STAGES
from cmbrl.steps.job import Job
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.storage.records import Json, read_record, write_record
from cmbrl.utils.plugins import source_files


def _digest(files: Iterable[Path]) -> str:
    """Hash source files, whatever their order. Line endings may differ between machines."""
    contents = sorted(file.read_bytes().replace(b"\r\n", b"\n") for file in files)
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:20]


@cache
def code_digest() -> str:
    """Hash the code that computes a cell: the library's, and this file's."""
    here = Path(__file__)
    files = Path(cmbrl.__path__[0]).rglob("*.py")
    return _digest([here, *(file for file in files if here.parents[1] not in file.parents)])


def source_digest(name: str) -> str:
    """Hash the code of a `package.module:Name`, with what it imports."""
    return _digest(source_files(name))


_digest_when_imported = cache(source_digest)
"""A process keeps the code that it first imported, whatever then happens to the files."""


@dataclass(frozen=True)
class Cell:
    params: Params
    out: Path
    """The sweep's folder."""
    data: str
    """The digest of the data set."""
    extracts: bool
    """Whether a backbone reads the data."""
    shared_files: str
    """The digest of the user's files that the shared stages read: a backbone, prior or test."""
    sources: dict[str, str]
    """The digest of each `package.module:Name` in the parameters."""
    grid: Json
    excluded: str | None = None
    """Set in a cell that scores a grid value on a training domain: the unseen domain of the cell
    that it serves, whose rows it never reads."""
    inner: tuple["Cell", ...] = ()
    """The cells that score this one's grid values so."""
    code: str = field(default_factory=code_digest)

    @property
    def name(self) -> str:
        """The unseen domain comes first, since Prefect and MLflow cut long names."""
        method, domain = self.params.method, self.params.data.test_domain
        start = f"{domain}: {method}"
        if self.excluded is not None:
            start = f"{self.excluded}: {method}, choosing on {domain}"
        values = (f"{key}={file_names_only(value)}" for key, value in self.grid.items())
        return ", ".join([start, f"seed {self.params.seed}", *values])

    @property
    def cache(self) -> StepCache:
        """The stages that the sweep's cells share. The data counts by content, and not by path."""
        data = {"data.source": self.data, "data.folder": None, "excluded": self.excluded}
        return StepCache(self.out / "work", data | {"code": self.code, "own": self.shared_files})

    @cached_property
    def folder(self) -> Path:
        """It exists only once the cell is finished."""
        return self.out / "cells" / self.cache.key("evaluate", self.params, sources=self.sources)

    @property
    def model(self) -> str:
        """Its model's folder within the sweep's."""
        return f"cells/{self.folder.name}/model"

    def stage_folder(self, stage: str) -> Path:
        return self.cache.folder(stage, self.params)

    def result(self) -> Json:
        return read_record(self.folder, "cell")[0]

    def scores_too_few_people(self) -> bool:
        """Whether it is finished, and a score of its own could give one of a few people away."""
        return self.folder.exists() and bool(small_splits(self.result()["metrics"]))


def compute(cell: Cell, prepare_only: bool = False) -> None:
    """Compute a cell, and any shared step that no other cell has computed yet."""
    if cell.code != code_digest():
        raise InputError("This worker has another version of cmbrl than the sweep's.")
    for name, digest in cell.sources.items():
        if digest != _digest_when_imported(name):
            raise InputError(
                f"This worker has another version of the code of {name}. Update it, or restart it."
            )
    if not cell.out.is_dir():
        raise InputError(f"This worker does not see {cell.out}. Workers must share that folder.")
    job = cell.cache.attach(Job(apply_method(cell.params), partial(_dataset, cell)))
    # The first cell fills the feature cache, and the others wait for it.
    extracts = cell.extracts and not cell.params.images.finetune_steps
    waits = extracts and not cell.stage_folder("prepare").exists()
    with FileLock(cell.cache.root / "features.lock") if waits else nullcontext():
        cell.cache.fill(job, "prepare", run_step)
    if not prepare_only:
        for stage in SHARED_STAGES:
            cell.cache.fill(job, stage, run_step)
        cell.cache.create(cell.folder, partial(_finish, cell, job))


def _dataset(cell: Cell) -> Dataset:
    dataset = load_dataset(cell.params.data, cell.params.seed, cell.params.evaluation.by)
    if cell.data != digest_of(dataset):
        raise InputError("The data has changed since the sweep began, or differs on this worker.")
    if cell.excluded is None:
        return dataset
    return dataset.subset((domain_names(dataset) != cell.excluded).nonzero()[0])


def _finish(cell: Cell, job: Job, folder: Path) -> None:
    """Run the remaining steps. A cell that only serves a choice keeps its scores alone."""
    if cell.excluded is None:
        job = replace(job, references=partial(_references, cell))
    for step in STAGES:
        if step not in SHARED_STAGES:
            run_step(job, step)
    if cell.excluded is None:
        save_step(job, "evaluate", folder)
        cell.cache.link_backbone(folder / "model")
        _save_unseen(job.evaluation, folder)
    record, params = record_of(job), STAGES["evaluate"].values(cell.params)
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
    model, rows, output = evaluation.model, evaluation.prepared.test, evaluation.outputs["test"]
    own = Predictions.of(rows, output, model.preprocessing.target, model.threshold)
    references = evaluation.references.outputs if evaluation.references else {}
    others = {name: outputs["test"] for name, outputs in references.items()}
    save_parts(folder, "unseen", **vars(own), references=others)
