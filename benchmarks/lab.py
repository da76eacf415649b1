"""Train and score many variants in one process. Recent phases are shared, as in a sweep."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from cmbrl import training
from cmbrl.data.dataset import Dataset
from cmbrl.data.prepare import Prepared, prepare
from cmbrl.data.rows import Rows
from cmbrl.data.sources import load_dataset
from cmbrl.evaluation import evaluate
from cmbrl.flows.stages.graph import STAGES
from cmbrl.flows.sweep.results import named_scores
from cmbrl.latent.representation import Representation
from cmbrl.model import Model
from cmbrl.params.methods import apply_method
from cmbrl.params.schema import Params
from cmbrl.storage import Json

T = TypeVar("T")

KEPT = 3


class Lab:
    def __init__(self) -> None:
        self._recent: dict[str, OrderedDict[str, Any]] = defaultdict(OrderedDict)

    def _shared(self, stage: str, params: Params, work: Callable[[], T]) -> T:
        recent, key = self._recent[stage], repr(STAGES[stage].inputs(params))
        recent[key] = recent.pop(key) if key in recent else work()
        if len(recent) > KEPT:
            recent.popitem(last=False)
        return recent[key]

    def data(self, params: Params) -> tuple[Dataset, Prepared]:
        def read() -> tuple[Dataset, Prepared]:
            dataset = load_dataset(params.data, params.seed)
            return dataset, prepare(dataset, params)

        return self._shared("prepare", params, read)

    def latents(self, params: Params) -> tuple[Representation, Rows]:
        rows, params = self.data(params)[1].training, apply_method(params)
        return self._shared("train_vae", params, lambda: training.learn_latents(rows, params))

    def model(self, params: Params) -> Model:
        params, prepared = apply_method(params), self.data(params)[1]
        representation, z = self.latents(params)
        screening = self._shared("mi_tests", params, lambda: training.screen(z, params))
        blanket = self._shared("verify", params, lambda: training.verify(z, screening, params))
        predictor = training.learn_predictor(z, blanket, params)
        model = Model(params, prepared.coding, representation, blanket, predictor)
        return training.validated(model, prepared.validation, params.device)

    def scores(self, params: Params) -> Json:
        metrics = evaluate(self.model(params), self.data(params)[1])
        return {
            **named_scores(metrics["test"]),
            **named_scores(metrics["validation"], "validation_"),
            "invariance": metrics["invariance"]["status"],
            "blanket": metrics["blanket"]["size"],
            "latents": metrics["blanket"]["candidates"],
        }
