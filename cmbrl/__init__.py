"""Causal Markov blanket representation learning: train on a few domains, predict in a new one.

The names in `__all__` are the public interface. They load on first use, so that the command line
starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cmbrl.errors import InputError, TrainingError
    from cmbrl.estimator import CMBRLClassifier, CMBRLRegressor, load
    from cmbrl.selector import MarkovBlanketSelector

__version__ = "0.1.0"
__all__ = [
    "CMBRLClassifier",
    "CMBRLRegressor",
    "InputError",
    "MarkovBlanketSelector",
    "TrainingError",
    "load",
]
_MODULES = {"InputError": "errors", "TrainingError": "errors", "MarkovBlanketSelector": "selector"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cmbrl' has no attribute {name!r}")
    return getattr(import_module(f"cmbrl.{_MODULES.get(name, 'estimator')}"), name)
