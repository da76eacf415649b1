"""The probability from which the positive class is predicted, and what that yields."""

from numbers import Real
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.target import Target
from cmbrl.params.schema import EvaluationParams
from cmbrl.utils.privacy import MIN_PEOPLE

MIN_ROWS = 20
GOALS = ("threshold", "sensitivity", "specificity")


def check_share(name: str, value: object) -> None:
    """Check a level, a threshold, or the goal that is to set one."""
    if value is None:
        return
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise InputError(f"{name} must lie between 0 and 1, such as 0.9, not {value!r}.")


class Goal(NamedTuple):
    """What the threshold is set by."""

    name: str
    """One of the `GOALS`."""
    value: float

    @classmethod
    def of(cls, target: Target, **given: float | None) -> Self | None:
        """Check the user's arguments, of which one at most may be given."""
        for name, value in given.items():
            check_share(name, value)
        goals = [cls(name, float(value)) for name, value in given.items() if value is not None]
        if len(goals) > 1:
            raise InputError(f"Give {goals[0].name} or {goals[1].name}, and not both.")
        for goal in goals:
            target.require_positive(goal.name)
        return goals[0] if goals else None

    @classmethod
    def in_params(cls, params: EvaluationParams, target: Target) -> Self | None:
        return cls.of(target, **{name: getattr(params, name) for name in GOALS})


def choose_threshold(
    goal: Goal, p: Array, held_out: Array, y: Array, weight: Array | None = None
) -> tuple[float, str]:
    """Choose a threshold, and say what it rests on.

    That is the `held_out` probabilities of the rows with the labels `y` or, if those are too few,
    the probabilities `p` of all rows. With n positives, the k-th lowest catches a new one with
    probability 1 - k / (n + 1). A specificity is the sensitivity for the other class.
    """
    if goal.name == "threshold":
        return goal.value, "as asked"
    positive = goal.name == "sensitivity"
    which, own = "positives" if positive else "negatives", y == positive
    p, labelled = (part if positive else 1 - part for part in (p, held_out[own]))
    order = labelled.argsort()
    shares = (np.ones(len(order)) if weight is None else weight[own][order]).cumsum()
    missed = (1 - goal.value) * (len(order) + 1) / max(len(order), 1) * shares.max(initial=0)
    rank = int(np.searchsorted(shares, missed * (1 + 1e-9), "right"))
    basis = f"for a {goal.name} of {100 * goal.value:g}% "
    if rank and len(order) >= MIN_PEOPLE:
        threshold = labelled[order[rank - 1]]
        basis += f"among the {len(order):,} labelled {which}"
    elif len(p) >= MIN_ROWS:
        ordered = np.sort(p)
        threshold = ordered[np.searchsorted(ordered.cumsum(), (1 - goal.value) * ordered.sum())]
        threshold = threshold if rank else labelled.min(initial=threshold)
        basis += f"if the model's probabilities are right. Too few {which} are labelled to check it"
    else:
        raise InputError(
            f"{len(p)} rows are too few to set a threshold for a {goal.name} of {goal.value:g}. "
            f"Give at least {MIN_ROWS}, or give the threshold itself."
        )
    # Rounded down, so that it is no row's own probability, and still catches that row.
    odds = np.floor(20 * special.logit(np.clip(threshold, 1e-300, 1 - 1e-15)) - 0.01) / 20
    return float(special.expit(odds if positive else -max(odds, -36))), basis


def yields(threshold: float, p: Array, y: Array) -> dict[str, float | None]:
    """Compute the sensitivity, specificity and predictive values. `y` may hold probabilities."""
    flagged = p >= threshold
    hits, cleared = y @ flagged, (1 - y) @ ~flagged
    ratios = {
        "sensitivity": (hits, y.sum()),
        "specificity": (cleared, (1 - y).sum()),
        "ppv": (hits, flagged.sum()),
        "npv": (cleared, (~flagged).sum()),
    }
    return {name: float(part / whole) if whole else None for name, (part, whole) in ratios.items()}
