"""Run one stage into its folder, whole or not at all."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path

from cmbrl.data.rows import Rows
from cmbrl.files import staged_folder
from cmbrl.flows.stages.graph import STAGES
from cmbrl.flows.watching import Watcher
from cmbrl.params.schema import Params
from cmbrl.storage import read_record, write_record


@dataclass(frozen=True)
class Job:
    params: Params
    folders: Mapping[str, Path]
    """Where each stage's output is, or is to go."""
    watcher: Watcher = field(default_factory=Watcher)
    digest: str | None = None
    """The checksum that the data must have."""

    def run(self, name: str) -> None:
        stage, started = STAGES[name], time.perf_counter()
        visible = {need: self.folders[need] for need in stage.needs}
        job = replace(self, params=stage.view(self.params), folders=visible)
        with staged_folder(self.folders[name]) as new:
            import_module(f"cmbrl.flows.stages.{name}").run(job, new)
            if name != "evaluate":
                write_record(new, "stage", {"seconds": time.perf_counter() - started})

    def seconds(self, name: str) -> float:
        return float(read_record(self.folders[name], "stage")[0]["seconds"])

    def training(self) -> Rows:
        return Rows.load(self.folders["prepare"], "training")

    def latents(self) -> Rows:
        """The identity encoder stores none: they are the training rows."""
        stored = (self.folders["train_vae"] / "latents.json").exists()
        return Rows.load(self.folders["train_vae"], "latents") if stored else self.training()
