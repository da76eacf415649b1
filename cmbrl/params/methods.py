"""A method is a preset: the values that it gives to the switches left at `auto`."""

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
