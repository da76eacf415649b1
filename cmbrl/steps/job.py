"""One training: its parameters, the user's own parts, and the products of the steps so far."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from torch import nn

from cmbrl.blanket.search import Map, in_threads
from cmbrl.params.schema import Params
from cmbrl.steps.graph import STAGES
from cmbrl.storage.records import OWN_FILES, Json, read_record, write_record
from cmbrl.utils.rows import Rows

if TYPE_CHECKING:
    from cmbrl.evaluation.references import References
    from cmbrl.inputs.dataset import Dataset
    from cmbrl.inputs.prepare import Prepared
    from cmbrl.steps.evaluate import Evaluation


def module_of(step: str) -> Any:
    """Import a step's module, which has `run` and `RECORD`. A stage imports only its own."""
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
    _fields: dict[str, Any] = field(default_factory=dict, init=False)

    def run(self, step: str) -> Any:
        """Run one step. It sees only the parameters that its `Stage` lists."""
        view, started = replace(self, params=STAGES[step].view(self.params)), time.perf_counter()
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
        """Get a step's product, from its folder if another process ran it."""
        if step not in self.products:
            self.products[step] = module_of(step).RECORD.load(self.folders[step], OWN_FILES)
        return self.products[step]

    def save(self, step: str, folder: Path) -> None:
        """Write a step's products into an empty folder, for `folders` of another job."""
        if step == "evaluate":
            self.evaluation.write(folder)
        else:
            module_of(step).RECORD.save(self.product(step), folder)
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

    def prepared(self, field: str) -> Any:
        """Get one field of `Prepared`. The whole of it would make every stage load the backbone."""
        if "prepare" in self.products:
            return getattr(self.products["prepare"], field)
        if field not in self._fields:
            record = module_of("prepare").RECORD
            self._fields[field] = record.load_field(self.folders["prepare"], field)
        return self._fields[field]

    def rows(self, part: str) -> Rows:
        """Get the `training`, `validation` or `test` rows."""
        return self.prepared(part)

    def latents(self) -> Rows:
        """Get the training rows' latents from Phase I."""
        rows: Rows | None = self.product("train_vae").rows
        return self.rows("training") if rows is None else rows

    @property
    def evaluation(self) -> "Evaluation":
        return self.product("evaluate")
