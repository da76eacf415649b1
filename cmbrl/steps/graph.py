"""The steps in order, and the parameters, steps and code that each reads.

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
    needs: tuple[str, ...]
    code: tuple[str, ...]
    """Files and folders of the library, besides those that every stage reads."""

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


SHARED_CODE = ("nn", "params", "steps/job.py", "storage", "utils")
_RUN = ("seed", "device")
_RULE = ("level", "min_effect", "lenient", "threshold", "max_rounds")
_TESTS = ("custom", "entropy", "evidence", "heldout", "masked", "regression", "screening", "search")

STAGES = {
    stage.name: stage
    for stage in (
        Stage(
            "prepare",
            (*_RUN, "data", "images", "evaluation.by"),
            (),
            ("datasets", "inputs", "shortcuts"),
        ),
        Stage("train_vae", ("method", *_RUN, "latent"), ("prepare",), ("latent",)),
        Stage(
            "mi_tests",
            (
                "method",
                *_RUN,
                *(f"blanket.{k}" for k in ("test", "search", "max_rows", "max_steps")),
            ),
            ("prepare", "train_vae"),
            tuple(f"blanket/{name}.py" for name in _TESTS),
        ),
        Stage(
            "verify",
            (*_RUN, *(f"blanket.{k}" for k in _RULE)),
            ("prepare", "train_vae", "mi_tests"),
            ("blanket",),
        ),
        Stage(
            "train_predictor",
            ("method", *_RUN, "data.nuisance", "blanket.lenient", "predictor"),
            ("prepare", "train_vae", "mi_tests", "verify"),
            ("adaptation", "latent", "learners", "predictor", "shortcuts", "steps/striking.py"),
        ),
        Stage(
            "evaluate",
            ("method", *_RUN, *SECTIONS),
            ("prepare", "train_vae", "mi_tests", "verify", "train_predictor"),
            ("adaptation", "audit", "evaluation", "latent", "model", "report"),
        ),
    )
}
