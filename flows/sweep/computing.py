"""Compute one cell, and any shared stage that no other cell has computed yet."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock

from cmbrl.data.prepare import Prepared
from cmbrl.errors import InputError
from cmbrl.evaluation import evaluate
from cmbrl.files import sha256_of
from cmbrl.flows.stages.evaluate import assemble
from cmbrl.flows.stages.graph import STAGES
from cmbrl.flows.stages.job import Job
from cmbrl.flows.stages.train_predictor import predictor_of
from cmbrl.flows.sweep.cell import SHARED_STAGES, Cell, code_digest
from cmbrl.flows.watching import Watcher
from cmbrl.nn.checkpoint import checkpoints_in
from cmbrl.params.methods import apply_method
from cmbrl.storage import write_record


def compute(cell: Cell, watcher: Watcher) -> None:
    if cell.code != code_digest():
        raise InputError("This worker has another version of cmbrl than the sweep's.")
    if not cell.out.is_dir():
        raise InputError(f"This worker does not see {cell.out}. Workers must share that folder.")
    for stage in SHARED_STAGES:
        watcher.step(stage, partial(compute_stage, cell, stage, watcher))
    _once(cell.folder, cell.out, partial(_finish, cell, watcher))


def compute_stage(cell: Cell, stage: str, watcher: Watcher) -> None:
    def work(folder: Path) -> None:
        # The first cell fills the feature cache, and the others wait for it.
        extracts = stage == "prepare" and cell.images and not cell.params.images.finetune_steps
        with FileLock(cell.out / "work" / "features.lock") if extracts else nullcontext():
            _job(cell, watcher, **{stage: folder}).run(stage)
        _share_backbone(folder, cell.out)

    _once(cell.stage_folder(stage), cell.out, work)


def _job(cell: Cell, watcher: Watcher, **folders: Path) -> Job:
    shared = {stage: cell.stage_folder(stage) for stage in SHARED_STAGES}
    return Job(apply_method(cell.params), shared | folders, watcher, cell.data)


def _once(folder: Path, out: Path, work: Callable[[Path], None]) -> None:
    """The folder appears whole, by one rename. A kill leaves a checkpoint for the next try."""
    if folder.exists():
        return
    scratch = out / "work" / "unfinished" / folder.name
    with FileLock(out / "work" / "locks" / folder.name):
        if folder.exists():
            return
        shutil.rmtree(scratch / "new", ignore_errors=True)
        (scratch / "new").mkdir(parents=True)
        with checkpoints_in(scratch):
            work(scratch / "new")
        folder.parent.mkdir(exist_ok=True)
        (scratch / "new").rename(folder)
        shutil.rmtree(scratch)


def _finish(cell: Cell, watcher: Watcher, folder: Path) -> None:
    job, started = _job(cell, watcher), time.perf_counter()
    predictor = watcher.step("train_predictor", partial(predictor_of, job))

    def score() -> None:
        prepared = Prepared.load(job.folders["prepare"])
        model = assemble(job, prepared, predictor)
        metrics = evaluate(model, prepared)
        model.save(folder / "model")
        _share_backbone(folder / "model", cell.out)
        seconds = time.perf_counter() - started + sum(map(job.seconds, SHARED_STAGES))
        params = STAGES["evaluate"].values(cell.params)
        write_record(folder, "cell", {"params": params, "metrics": metrics, "seconds": seconds})

    watcher.step("evaluate", score)


def _share_backbone(folder: Path, out: Path) -> None:
    """Equal backbones become hard links to one file, on a file system that has them."""
    own = folder / "backbone.safetensors"
    if own.exists():
        shared, link = out / "work" / f"backbone-{sha256_of(own)[:20]}", own.with_suffix(".link")
        with suppress(OSError):
            os.link(own, shared)
        with suppress(OSError):
            if not own.samefile(shared):
                os.link(shared, link)
                link.replace(own)
