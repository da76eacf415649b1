"""Causal Markov blanket representation learning: train on a few domains, predict in a new one.

The names in `__all__` are the public interface. They load on first use, so that the command line
starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cmbrl.balancing import balancing_weights
    from cmbrl.errors import InputError, TrainingError
    from cmbrl.estimator import CMBRLClassifier, CMBRLRegressor, load
    from cmbrl.examination import examine
    from cmbrl.invariance import check_invariance
    from cmbrl.learners.objectives.objective import Objective
    from cmbrl.params.concepts import Concept, Words
    from cmbrl.selector import MarkovBlanketSelector

__version__ = "0.4.0"
__all__ = [
    "CMBRLClassifier",
    "CMBRLRegressor",
    "Concept",
    "InputError",
    "MarkovBlanketSelector",
    "Objective",
    "TrainingError",
    "Words",
    "balancing_weights",
    "check_invariance",
    "examine",
    "load",
]
_MODULES = {
    "Concept": "params.concepts",
    "InputError": "errors",
    "MarkovBlanketSelector": "selector",
    "Objective": "learners.objectives.objective",
    "TrainingError": "errors",
    "Words": "params.concepts",
    "balancing_weights": "balancing",
    "check_invariance": "invariance",
    "examine": "examination",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cmbrl' has no attribute {name!r}")
    return getattr(import_module(f"cmbrl.{_MODULES.get(name, 'estimator')}"), name)
