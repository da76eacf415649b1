"""The probability from which the positive class is predicted, and what that yields."""

from numbers import Real
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.target import Target
from cmbrl.params.schema import EvaluationParams
from cmbrl.utils.groups import Design
from cmbrl.utils.privacy import MIN_PEOPLE

MIN_THRESHOLD_PEOPLE = 20
"""A threshold that rests on probabilities in place of labels needs that many people."""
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
    goal: Goal, p: Array, held_out: Array, y: Array, design: Design
) -> tuple[float, str]:
    """Choose a threshold, and say what it rests on.

    `p` holds the model's probabilities for the rows of the `design`. The first rows have the labels
    `y`, and the probabilities `held_out` from fits that had not seen them.
    """
    if goal.name == "threshold":
        return goal.value, "as asked"
    if goal.name == "sensitivity":
        log_odds, basis = _cutoff(goal, "positives", p, held_out, y == 1, design)
        return float(special.expit(log_odds)), basis
    # A specificity is the sensitivity for the other class. The threshold must stay below 1.
    log_odds, basis = _cutoff(goal, "negatives", 1 - p, 1 - held_out, y == 0, design)
    return float(special.expit(-max(log_odds, -36))), basis


def _cutoff(
    goal: Goal, which: str, p: Array, held_out: Array, in_class: Array, design: Design
) -> tuple[float, str]:
    """Find the log-odds of a class from which the goal's share of it is caught.

    Of n independent cases, the k-th lowest catches a new one with probability 1 - k / (n + 1). That
    must hold for the model's own probabilities too, or the cutoff could pass above many that tie.
    With too few labels, each row counts as a case by its probability.
    """
    cases = in_class.nonzero()[0]
    counts = design[cases].counts()
    may_miss = (1 - goal.value) * (counts.sum() + 1) - 1 + 1e-9
    basis = f"for a {goal.name} of {100 * goal.value:g}% "
    if may_miss >= 0 and design[cases].people >= MIN_PEOPLE:
        cutoff = min(_lowest_after(may_miss, own[cases], counts) for own in (held_out, p))
        basis += f"among the {len(cases):,} labelled {which}"
    elif design.people >= MIN_THRESHOLD_PEOPLE:
        counts = design.weight * p
        cutoff = _lowest_after((1 - goal.value) * counts.sum(), p, counts)
        if may_miss < 0:
            cutoff = held_out[cases].min(initial=cutoff)
        basis += f"if the model's probabilities are right. Too few {which} are labelled to check it"
    else:
        raise InputError(
            f"{design.people} {'rows' if design.people == len(p) else 'groups'} are too few to set "
            f"a threshold for a {goal.name} of {goal.value:g}. Give at least "
            f"{MIN_THRESHOLD_PEOPLE}, or give the threshold itself."
        )
    # Rounded down, so that it is no row's own probability, and still catches that row.
    return np.floor(20 * special.logit(np.clip(cutoff, 1e-300, 1 - 1e-15)) - 0.01) / 20, basis


def _lowest_after(missed: float, p: Array, weight: Array) -> float:
    """Find the highest of the probabilities that has no more than the weight `missed` below it."""
    order = p.argsort()
    return float(p[order[np.searchsorted(weight[order].cumsum()[:-1], missed, "right")]])


def describe_yields(
    threshold: float, p: Array, held_out: Array, y: Array, design: Design
) -> tuple[dict[str, float | None], str]:
    """Compute the sensitivity, specificity and predictive values, and put them in words.

    The arguments are those of `choose_threshold`. With too few labels, `p` stands in for them.
    """
    text = f"It flags {np.average(p >= threshold, weights=design.weight):.0%} of these rows."
    labelled = design[: len(y)]
    if min(labelled[y == label].people for label in (0, 1)) >= MIN_PEOPLE:
        source, p, weight = f"On the {len(y):,} labels", held_out, labelled.weight
    else:
        source, y, weight = "By the model's own probabilities", p, design.weight
    flagged, positives, negatives = p >= threshold, weight * y, weight * (1 - y)
    hits, cleared = positives @ flagged, negatives @ ~flagged
    ratios = [
        ("sensitivity", "sensitivity", hits, positives.sum()),
        ("specificity", "specificity", cleared, negatives.sum()),
        ("ppv", "positive predictive value", hits, weight @ flagged),
        ("npv", "negative predictive value", cleared, weight @ ~flagged),
    ]
    yields = {key: float(part / whole) if whole else None for key, _, part, whole in ratios}
    figures = ", ".join(f"{name} {part / whole:.0%}" for _, name, part, whole in ratios if whole)
    return yields, f"{text} {source} it yields: {figures}."
