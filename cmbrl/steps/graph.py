"""The steps in order, and the parameters and code that each reads.

Each is a stage of dvc.yaml, which is written from this list.
"""

from dataclasses import dataclass
from functools import lru_cache

from cmbrl.params.methods import apply_method
from cmbrl.params.parse import SECTIONS, SPECS, flatten, override
from cmbrl.params.schema import Params


@lru_cache(maxsize=16)
def _resolved(params: Params) -> dict[str, object]:
    """Apply the method's presets, and list the values by key.

    A sweep asks for this many times in a row for each cell.
    """
    return flatten(apply_method(params))


@dataclass(frozen=True)
class Stage:
    name: str
    params: tuple[str, ...]
    """Keys or whole sections."""
    code: tuple[str, ...]
    """Files and folders of the library, besides those that every stage reads."""

    @property
    def needs(self) -> list[str]:
        """The steps before it, whose products it may read."""
        return list(STAGES)[: list(STAGES).index(self.name)]

    def values(self, params: Params) -> dict[str, object]:
        """List the values that it reads, once the method's presets are applied."""
        resolved = _resolved(params)
        keys = [key for key in SPECS if key in self.params or key.split(".")[0] in self.params]
        return {key: resolved[key] for key in keys}

    def inputs(self, params: Params) -> dict[str, object]:
        """List all that decides its result. A method counts through the switches that it sets."""
        stages = [*(STAGES[need] for need in self.needs), self]
        read = {key: value for stage in stages for key, value in stage.values(params).items()}
        return {key: read[key] for key in read if key != "method" or self.name == "evaluate"}

    def view(self, params: Params) -> Params:
        """Reset every other parameter to its default, so that none can be read by mistake."""
        return override(Params(), self.values(params))


SHARED_CODE = ("errors.py", "nn", "params", "steps/job.py", "storage", "utils")
_RUN = ("seed", "device")
_TESTS = ("blanket.test", "blanket.search", "blanket.max_rows", "blanket.max_steps")
_SEARCH = ("level", "min_effect", "lenient", "threshold", "max_rounds")

_STAGES = (
    Stage(
        "prepare",
        params=(*_RUN, "data", "images", "evaluation.by", "evaluation.phrases"),
        code=("concepts", "datasets", "inputs", "io", "shortcuts"),
    ),
    Stage("train_vae", params=("method", *_RUN, "latent"), code=("latent",)),
    Stage("mi_tests", params=("method", *_RUN, *_TESTS), code=("blanket",)),
    Stage("verify", params=(*_RUN, *(f"blanket.{key}" for key in _SEARCH)), code=("blanket",)),
    Stage(
        "train_predictor",
        params=("method", *_RUN, "data.nuisance", "blanket.lenient", "predictor"),
        code=(
            *("adaptation", "inputs", "latent", "learners", "predictor", "shortcuts"),
            "steps/latent_nuisances.py",
        ),
    ),
    Stage(
        "evaluate",
        params=("method", *_RUN, *SECTIONS),
        code=(
            *("adaptation", "audit", "concepts", "evaluation", "latent", "model", "predictor"),
            "report",
        ),
    ),
)
STAGES = {stage.name: stage for stage in _STAGES}
