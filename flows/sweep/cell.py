"""A cell is one training of a sweep: one unseen domain, method, seed and point of the grid.

Its folder, and those of the steps that it shares with other cells, are named by a key that covers
the data's content, the code and the parameters that are read. So any change gets a new folder.
"""

import hashlib
import json
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path

from filelock import FileLock

import cmbrl
import cmbrl.flows
from cmbrl.datasets.sources import load_dataset
from cmbrl.errors import InputError
from cmbrl.evaluation.references import References, fit_references
from cmbrl.evaluation.scores import Scorer
from cmbrl.flows.sharing import file_names_only
from cmbrl.flows.training import record_of, run_step, save_step
from cmbrl.flows.watching import Watcher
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
from cmbrl.utils.outputs import as_array
from cmbrl.utils.plugins import is_import_path, source_files


@cache
def code_digest() -> str:
    """Hash all the code that computes a cell. Line endings may differ between machines."""
    library, flows = (Path(package.__path__[0]) for package in (cmbrl, cmbrl.flows))
    files = [path for path in sorted(library.rglob("*.py")) if flows not in path.parents]
    files += [flows / "training.py", flows / "sweep" / "cell.py"]
    return _digest([path.read_text("utf-8") for path in files])


def source_digest(name: str) -> str:
    """Hash the code of a `package.module:Name`, with what it imports. Other names give ""."""
    files = source_files(name) if is_import_path(name) else []
    contents = [hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")) for file in files]
    return _digest(sorted(own.hexdigest() for own in contents)) if files else ""


_digest_when_imported = cache(source_digest)
"""A process keeps the code that it first imported, whatever then happens to the files."""


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Cell:
    params: Params
    out: Path
    """The sweep's folder."""
    data: str
    """The digest of the data set."""
    extracts: bool
    """Whether a backbone reads the data."""
    weights: str = ""
    """The digest of the user's files that the shared stages read: a backbone, prior or test."""
    outside: str = ""
    """The digest of the user's code for the method, learner or objective."""
    grid: Json = field(default_factory=dict)
    excluded: str | None = None
    """Set in a cell that scores a grid value on a training domain: the unseen domain of the cell
    that it serves, whose rows it never reads."""
    inner: tuple["Cell", ...] = ()
    """The cells that score this one's grid values so."""
    sources: dict[str, str] = field(default_factory=dict)
    """The digest of each `package.module:Name` in the parameters, for a worker to compare."""
    code: str = field(default_factory=code_digest)

    @property
    def name(self) -> str:
        """The unseen domain comes first, since Prefect and MLflow cut long names."""
        p, values = (
            self.params,
            (f"{key}={file_names_only(value)}" for key, value in self.grid.items()),
        )
        if self.excluded is None:
            return ", ".join([f"{p.data.test_domain}: {p.method}", f"seed {p.seed}", *values])
        parts = (
            f"{self.excluded}: {p.method}",
            f"choosing on {p.data.test_domain}",
            f"seed {p.seed}",
        )
        return ", ".join([*parts, *values])

    @property
    def id(self) -> str:
        """Tells it from a cell of the same name, whose grid names a file in another folder."""
        return f"{self.name} {self.grid}"

    @property
    def cache(self) -> StepCache:
        """The stages that the sweep's cells share. The data counts by content, and not by path."""
        data = {"data.source": self.data, "data.folder": None, "excluded": self.excluded}
        return StepCache(self.out / "work", data | {"code": self.code, "weights": self.weights})

    @cached_property
    def folder(self) -> Path:
        """It exists only once the cell is finished."""
        return self.out / "cells" / self.cache.key("evaluate", self.params, outside=self.outside)

    def stage_folder(self, stage: str) -> Path:
        return self.cache.folder(stage, self.params)

    def result(self) -> Json:
        return read_record(self.folder, "cell")[0]

    def scores_too_few_people(self) -> bool:
        """Whether it is finished, and a score of its own could give one of a few people away."""
        return self.folder.exists() and bool(small_splits(self.result()["metrics"]))


def compute(cell: Cell, watcher: Watcher) -> None:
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
    job = _job(cell)
    for stage in SHARED_STAGES:
        watcher.step(stage, partial(_fill, cell, job, stage, watcher))
    cell.cache.create(cell.folder, partial(_finish, cell, job, watcher))


def prepare_rows(cell: Cell) -> None:
    """Compute a cell's first step alone."""
    _fill(cell, _job(cell), "prepare", Watcher())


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
    scorer = Scorer(evaluation.prepared.test, evaluation.model.preprocessing.target)
    references = evaluation.references.outputs if evaluation.references else {}
    parts = {"y": scorer.y, "group": scorer.group, "unit": scorer.unit}
    parts |= {"weight": scorer.weight, "threshold": evaluation.model.threshold}
    parts["references"] = {name: outputs["test"] for name, outputs in references.items()}
    save_parts(folder, "unseen", output=as_array(evaluation.outputs["test"]), **parts)
