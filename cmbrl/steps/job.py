"""One training: its parameters, the user's own parts, and the products of the steps so far."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from cmbrl.blanket.search import Map, in_threads
from cmbrl.params.schema import Params
from cmbrl.steps.graph import STAGES
from cmbrl.storage.parts import load_parts
from cmbrl.storage.records import Json, read_record, write_record
from cmbrl.utils.nuisance import Nuisance, Probe
from cmbrl.utils.rows import Rows

if TYPE_CHECKING:
    from cmbrl.evaluation.references import References
    from cmbrl.inputs.dataset import Dataset
    from cmbrl.inputs.prepare import Prepared
    from cmbrl.steps.evaluate import Evaluation


def module_of(step: str) -> Any:
    """Import a step's module, which has `run`, `save` and `load`."""
    return import_module(f"cmbrl.steps.{step}")


@dataclass(frozen=True)
class Job:
    params: Params
    dataset: "Callable[[], Dataset] | None" = None
    """Gives the data, in place of data.source."""
    learner: Any = None
    backbone: nn.Module | None = None
    """Objects that take the place of those that the parameters name."""
    with_baseline: bool = False
    """Whether to train ERM and the references too, for comparison."""
    scores_only: bool = False
    """Whether to leave out what only the audit and adaptation need. No score depends on it."""
    references: "Callable[[Prepared, int, bool], References] | None" = None
    """Gives the references for a seed and predictor.refit, where several jobs share them."""
    map: Map = in_threads
    """Runs the tests of Phase II's fast search, which are independent of each other."""
    folders: Mapping[str, Path] = field(default_factory=dict)
    """Where the steps that another process ran have saved their products."""
    products: dict[str, Any] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    def run(self, step: str) -> Any:
        """Run one step. It sees only the parameters and the products that its `Stage` lists."""
        stage, started = STAGES[step], time.perf_counter()
        products = {name: self.products[name] for name in stage.needs if name in self.products}
        folders = {name: self.folders[name] for name in stage.needs if name in self.folders}
        view = replace(self, params=stage.view(self.params), products=products, folders=folders)
        self.products[step] = module_of(step).run(view)
        self.seconds[step] = time.perf_counter() - started
        return self.products[step]

    def run_all(self, last: str = "evaluate") -> Self:
        """Run the steps up to that one whose products are still missing."""
        for step in (*STAGES[last].needs, last):
            if step not in self.products:
                self.run(step)
        return self

    def product(self, step: str) -> Any:
        if step not in self.products:
            self.products[step] = module_of(step).load(self.folders[step])
        return self.products[step]

    def save(self, step: str, folder: Path) -> None:
        """Write a step's products into an empty folder, for `folders` of another job."""
        module_of(step).save(self.product(step), folder)
        if step != "evaluate":
            write_record(folder, "stage", {"seconds": self.seconds_of(step)})

    def seconds_of(self, step: str) -> float:
        if step in self.seconds:
            return self.seconds[step]
        return float(read_record(self.folders[step], "stage")[0]["seconds"])

    def record(self) -> Json:
        """Gather what a tracker logs of a finished job, beside the files of its outputs."""
        return {
            "metrics": self.evaluation.metrics,
            "step_seconds": {step: self.seconds_of(step) for step in STAGES},
            "tests_curve": self.evaluation.tests_curve,
        }

    def rows(self, part: str) -> Rows:
        """Get the training, validation or test rows, without loading the others or a backbone."""
        if "prepare" in self.products:
            return getattr(self.products["prepare"], part)
        return Rows.load(self.folders["prepare"], part)

    def without_domain(self) -> list[Rows]:
        """Get the training rows as read without each of `domain_folds`, if that changes them."""
        if "prepare" in self.products:
            learnt = self.products["prepare"].without_domain
        else:
            learnt = load_parts(self.folders["prepare"], "without_domain", ()).get("columns", [])
        if not learnt:
            return []
        rows = self.rows("training")
        return [rows.with_x(torch.cat([rows.x[:, : -own.shape[1]], own], 1)) for own in learnt]

    def nuisances(self) -> list[Nuisance]:
        """Get those that came with the data. `striking.nuisances_of` adds the latents."""
        return list(self._of_nuisances("nuisances") or [])

    def before(self, part: str) -> Rows | None:
        """Get those rows as read with no regard to the nuisances, if that changes them."""
        before = self._of_nuisances("before")
        return self.rows(part).with_x(before[part]) if before else None

    def _of_nuisances(self, name: str) -> Any:
        if "prepare" in self.products:
            return getattr(self.products["prepare"], name)
        return load_parts(self.folders["prepare"], "nuisances", [Nuisance, Probe]).get(name)

    def latents(self) -> Rows:
        """Get the training rows' latents, which without a VAE are the training rows themselves."""
        rows: Rows | None = self.product("train_vae").rows
        return self.rows("training") if rows is None else rows

    @property
    def evaluation(self) -> "Evaluation":
        return self.product("evaluate")
