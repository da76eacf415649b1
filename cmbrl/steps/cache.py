"""Share the steps before the predictor between the jobs of a sweep or of a benchmark.

A step's products are stored in a folder that is named after all that decides them. So equal names
mean equal results, nothing is ever stale, and several processes can fill one cache.
"""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path

from filelock import FileLock

from cmbrl.nn.training import checkpoints_in
from cmbrl.params.schema import Params
from cmbrl.steps.graph import STAGES
from cmbrl.steps.job import Job
from cmbrl.storage.files import sha256_of

SHARED_STAGES = STAGES["train_predictor"].needs


@dataclass(frozen=True)
class StepCache:
    root: Path
    context: Mapping[str, object] = field(default_factory=dict)
    """What decides a result besides the parameters, such as a digest of the code. An entry
    replaces a parameter of its name, so that the data's content can count in place of its path."""

    def key(self, step: str, params: Params, **more: object) -> str:
        inputs = {**STAGES[step].inputs(params), **self.context, **more}
        return sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:20]

    def folder(self, step: str, params: Params) -> Path:
        return self.root / f"{step}-{self.key(step, params)}"

    def attach(self, job: Job) -> Job:
        """Make a job read the shared steps' products from this cache."""
        return replace(job, folders={step: self.folder(step, job.params) for step in SHARED_STAGES})

    def fill(self, job: Job, step: str, run: Callable[[Job, str], object] = Job.run) -> None:
        """Run and store a step of an attached job, unless another job has done so."""

        def write(folder: Path) -> None:
            run(job, step)
            job.save(step, folder)
            self.link_backbone(folder)

        self.create(job.folders[step], write)

    def run_all(self, job: Job, last: str = "evaluate") -> Job:
        """Run the steps up to that one. Of the shared ones, only those that are not stored."""
        job = self.attach(job)
        for step in (*STAGES[last].needs, last):
            if step in SHARED_STAGES:
                self.fill(job, step)
            else:
                job.run(step)
        return job

    def create(self, folder: Path, write: Callable[[Path], None]) -> None:
        """Write a folder once, and make it appear whole by a rename.

        Another process that wants it waits. A kill leaves a checkpoint for the next try.
        """
        if folder.exists():
            return
        scratch = self.root / "unfinished" / folder.name
        with FileLock(self.root / "locks" / folder.name):
            if folder.exists():
                return
            shutil.rmtree(scratch / "new", ignore_errors=True)
            (scratch / "new").mkdir(parents=True)
            with checkpoints_in(scratch):
                write(scratch / "new")
            folder.parent.mkdir(exist_ok=True)
            (scratch / "new").rename(folder)
            shutil.rmtree(scratch)

    def link_backbone(self, folder: Path) -> None:
        """Make equal backbones hard links to one file, on a file system that has them."""
        for own in [*folder.glob("backbone.safetensors"), *folder.glob("*/**/*.safetensors")]:
            shared, link = self.root / f"backbone-{sha256_of(own)[:20]}", own.with_suffix(".link")
            with suppress(OSError):
                os.link(own, shared)
            with suppress(OSError):
                if not own.samefile(shared):
                    os.link(shared, link)
                    link.replace(own)
