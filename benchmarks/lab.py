"""Train and score many variants in one process. Recent phases are shared, as in a sweep."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from cmbrl.datasets.sources import load_dataset
from cmbrl.flows.sweep.results import named_scores
from cmbrl.inputs.dataset import Dataset
from cmbrl.inputs.prepare import Prepared
from cmbrl.latent.representation import Representation
from cmbrl.model.trained import Model
from cmbrl.params.schema import Params
from cmbrl.steps.graph import STAGES
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json
from cmbrl.utils.rows import Rows

KEPT = 3


class Lab:
    def __init__(self, scores_only: bool = False) -> None:
        self.scores_only = scores_only
        """Whether the models may lack what the audit and adaptation need."""
        self._recent: dict[str, OrderedDict[str, Any]] = defaultdict(OrderedDict)

    def _shared(self, name: str, key: object, work: Callable[[], Any]) -> Any:
        recent, key = self._recent[name], repr(key)
        recent[key] = recent.pop(key) if key in recent else work()
        if len(recent) > KEPT:
            recent.popitem(last=False)
        return recent[key]

    def dataset(self, params: Params) -> Dataset:
        load = partial(load_dataset, params.data, params.seed)
        return self._shared("dataset", (params.data, params.seed), load)

    def job(self, params: Params, last: str = "evaluate") -> Job:
        """Run the steps up to that one, or take their products from a recent job."""
        job = Job(params, partial(self.dataset, params), scores_only=self.scores_only)
        for step in (*STAGES[last].needs, last):
            job.products[step] = self._shared(
                step, STAGES[step].inputs(params), partial(job.run, step)
            )
        return job

    def data(self, params: Params) -> tuple[Dataset, Prepared]:
        return self.dataset(params), self.job(params, "prepare").product("prepare")

    def latents(self, params: Params) -> tuple[Representation, Rows]:
        job = self.job(params, "train_vae")
        return job.product("train_vae").representation, job.latents()

    def model(self, params: Params) -> Model:
        return self.job(params).evaluation.model

    def scores(self, params: Params) -> Json:
        return scores_of(self.job(params))


def scores_of(job: Job) -> Json:
    metrics = job.evaluation.metrics
    return {
        **named_scores(metrics["test"]),
        **named_scores(metrics["validation"], "validation_"),
        "invariance": metrics["invariance"]["status"],
        "blanket": metrics["blanket"]["size"],
        "latents": metrics["blanket"]["candidates"],
    }
