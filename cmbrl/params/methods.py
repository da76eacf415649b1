"""A method is a preset: the values that it gives to the switches left at `auto`."""

from typing import Any, get_args

from cmbrl.params.parse import flatten, override
from cmbrl.params.schema import ObjectiveName, Params

_PLAIN: dict[str, object] = {
    "latent.identify": False,
    "blanket.search": "algorithm1",
    "predictor.learner": "network",
    "predictor.objective": "erm",
    "predictor.correction": False,
    "inference.mode": "encoder",
}
_ON_INPUTS = {"latent.encoder": "identity", "blanket.test": "none"}
_AS_PUBLISHED = {
    **_PLAIN,
    "latent.encoder": "xyu",
    "predictor.jitter": 0,
    "predictor.blend": 0,
    "inference.mode": "optimize",
}
_FOR_ESTIMATORS = (
    "positive",
    "validation",
    "time_ordered",
    "period",
    "nuisance",
    "class_names",
    "drop",
    "categorical",
    "text",
    "text_backbone",
    "keep",
)
# Where the encoder stays `auto`, Phase I chooses between q(z|x) and the identity from the data.
PRESETS: dict[str, dict[str, object]] = {
    "cmbrl": {
        **_PLAIN,
        "latent.identify": True,
        "blanket.test": "heldout",
        "predictor.learner": "blend",
        "predictor.correction": True,
    },
    "cmbrl-paper": {**_AS_PUBLISHED, "blanket.test": "entropy"},
    "icarl": {**_AS_PUBLISHED, "blanket.test": "none", "blanket.search": "pc"},
    **{
        name: {**_PLAIN, **_ON_INPUTS, "predictor.objective": name}
        for name in get_args(ObjectiveName)
    },
}


def apply_method(params: Params) -> Params:
    """Set the switches that are left at `auto`.

    A method without a preset, such as `boosting` or `package.module:Name`, is that learner on the
    inputs themselves, with no blanket and no correction.
    """
    current = flatten(params)
    preset = PRESETS.get(
        params.method, {**_PLAIN, **_ON_INPUTS, "predictor.learner": params.method}
    )
    if preset["predictor.learner"] == "blend" and params.predictor.objective not in ("auto", "erm"):
        preset = {**preset, "predictor.learner": "network"}  # Only it has objectives.
    return override(params, {key: preset[key] for key in preset if current[key] == "auto"})


def with_backbone(params: Params, name: str) -> Params:
    """Set the backbone of the text columns if there are any, and else that of the images."""
    return override(params, {"data.text_backbone" if params.data.text else "images.backbone": name})


def chosen_values(params: Params) -> dict[str, Any]:
    """List the values that differ from the method's defaults and that an estimator can take."""
    defaults = flatten(apply_method(Params(params.method)))
    about_data = [f"data.{k}" for k in _FOR_ESTIMATORS]
    return {
        key: value
        for key, value in flatten(params).items()
        if value != defaults[key] and "." in key and (key in about_data or "data." not in key)
    }


def runs_tests(params: Params) -> bool:
    """Whether there is a fast search, whose tests can run in parallel."""
    blanket = apply_method(params).blanket
    return blanket.test != "none" and blanket.search == "algorithm1"
