"""A method is a preset: the values that it gives to the switches left at `auto`."""

from typing import Any

from cmbrl.params.parse import flatten, override
from cmbrl.params.schema import Method, Params

PRESETS: dict[Method, dict[str, object]] = {
    # The encoder stays `auto`: Phase I chooses between q(z|x) and the identity from the data.
    "cmbrl": {"blanket.test": "heldout", "predictor.correction": True, "inference.mode": "encoder"},
    "cmbrl-paper": {
        "latent.encoder": "xyu",
        "blanket.test": "entropy",
        "predictor.correction": False,
        "inference.mode": "optimize",
    },
    "erm": {
        "latent.encoder": "identity",
        "blanket.test": "none",
        "predictor.correction": False,
        "inference.mode": "encoder",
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
    return apply_method(params).blanket.test != "none"
