"""Build the learner that the parameters name, or that the user gave as an object."""

from dataclasses import fields
from typing import Any

from cmbrl.errors import InputError, unknown_name
from cmbrl.learners.base import Learner
from cmbrl.learners.boosting import BoostingLearner
from cmbrl.learners.linear import LinearLearner
from cmbrl.learners.network import NetworkLearner
from cmbrl.learners.objectives.objective import Objective
from cmbrl.learners.objectives.training import OBJECTIVES
from cmbrl.learners.wrapped import WrappedLearner
from cmbrl.params.parse import override
from cmbrl.params.schema import Params, PredictorParams
from cmbrl.predictor.tuning import Stacking
from cmbrl.utils.plugins import import_object, is_import_path, one_line

_BUILT_IN: dict[str, Any] = {"boosting": BoostingLearner, "linear": LinearLearner}
_NETWORK_OPTIONS = ("hidden", "max_steps", "batch_size", "learning_rate", "weight_decay")
"""They are also keys of `predictor`."""


def choose_learner(params: PredictorParams, task: str, given: Any = None) -> Learner | Stacking:
    """Check and build the learner. `given` takes the place of the one in predictor.learner."""
    name, options = params.learner, dict(params.options)
    if given is None and is_import_path(name):
        given = import_object(name)
    is_objective = isinstance(given, type) and issubclass(given, Objective)
    is_network = is_objective or (given is None and name in ("auto", "network"))
    if is_network:
        name = "network"
    elif params.objective not in ("auto", "erm"):
        raise InputError(f"The objective {params.objective} trains the network, and not {name}.")
    elif given is not None:
        return WrappedLearner(_estimator(given, options, name), task)

    known = [own.name for own in fields(_BUILT_IN[name])] if name in _BUILT_IN else _NETWORK_OPTIONS
    if unknown := [option for option in options if option not in known]:
        raise unknown_name(f"option of the learner {name!r} named", unknown[0], known)
    if name in _BUILT_IN:
        return _BUILT_IN[name](**options)
    params = override(Params(predictor=params), {"predictor": options}).predictor
    if is_network:
        return NetworkLearner(params, _objective(params.objective, given))
    return Stacking(params)


def _objective(name: str, given: Any) -> type[Objective] | None:
    kind = given or (import_object(name) if is_import_path(name) else OBJECTIVES.get(name))
    if kind is None:
        return None
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise InputError(f"The objective {name} is not a subclass of cmbrl.Objective.")
    if kind.forward is Objective.forward:
        raise InputError(f"The objective {kind.__name__} has no method forward.")
    return kind


def _estimator(given: Any, options: dict[str, Any], name: str) -> Any:
    """Make an estimator from its class, a function that returns one, or an instance."""
    from sklearn.base import clone

    try:
        if isinstance(given, type) or (callable(given) and not hasattr(given, "fit")):
            return given(**options)
        return clone(given).set_params(**options) if options else given
    except Exception as error:
        raise InputError(f"Cannot build the learner {name}: {one_line(error)}.") from None
