"""A method is a preset: the values that it gives to the switches left at `auto`."""

from typing import Any, get_args

from cmbrl.params.parse import flatten, override
from cmbrl.params.schema import Method, ObjectiveName, Params

_PLAIN: dict[str, object] = {
    "blanket.search": "algorithm1",
    "predictor.objective": "erm",
    "predictor.correction": False,
    "inference.mode": "encoder",
}
_ON_INPUTS = {"latent.encoder": "identity", "blanket.test": "none"}
# Where the encoder stays `auto`, Phase I chooses between q(z|x) and the identity from the data.
PRESETS: dict[Method, dict[str, object]] = {
    "cmbrl": {**_PLAIN, "blanket.test": "heldout", "predictor.correction": True},
    "cmbrl-paper": {
        **_PLAIN,
        "latent.encoder": "xyu",
        "blanket.test": "entropy",
        "predictor.jitter": 0,
        "predictor.blend": 0,
        "inference.mode": "optimize",
    },
    "icarl": {**_PLAIN, "blanket.test": "none", "blanket.search": "pc"},
    **{
        name: {**_PLAIN, **_ON_INPUTS, "predictor.objective": name}
        for name in get_args(ObjectiveName)
    },
}


def apply_method(params: Params) -> Params:
    current = flatten(params)
    preset = PRESETS[params.method]
    return override(params, {key: preset[key] for key in preset if current[key] == "auto"})


def chosen_values(params: Params) -> dict[str, Any]:
    """What sets `params` apart from its method's defaults, the seed and the data's place aside."""
    defaults = flatten(apply_method(Params(params.method)))
    about_data = ("data.validation", "data.categorical")
    return {
        key: value
        for key, value in flatten(params).items()
        if value != defaults[key] and "." in key and (key in about_data or "data." not in key)
    }


def runs_tests(params: Params) -> bool:
    """Whether there is a fast search, whose tests can run in parallel."""
    blanket = apply_method(params).blanket
    return blanket.test != "none" and blanket.search == "algorithm1"
