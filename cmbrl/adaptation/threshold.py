"""The probability from which the second of two classes is predicted."""

from numbers import Real

import numpy as np
from scipy import special

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array
from cmbrl.utils.privacy import MIN_PEOPLE

MIN_ROWS = 20


def check_share(name: str, value: object, classes: int | None) -> None:
    """Check a threshold, or the sensitivity that is to set one."""
    if value is None:
        return
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise InputError(f"{name} must lie between 0 and 1, such as 0.9, not {value!r}.")
    if classes != 2:
        raise InputError(f"{name} needs a model of two classes.")


def choose_threshold(wanted: float, p: Array, positives: Array) -> tuple[float, str]:
    """Choose from the labelled positives' held-out probabilities, or if too few from all of `p`.

    With n positives, the k-th lowest catches a new one with probability 1 - k / (n + 1).
    """
    rank = int((1 - wanted) * (len(positives) + 1) + 1e-9)
    if rank and len(positives) >= MIN_PEOPLE:
        threshold = np.sort(positives)[min(rank, len(positives)) - 1]
        basis = f"by the {len(positives):,} labelled positives"
    elif len(p) >= MIN_ROWS:
        ordered = np.sort(p)
        threshold = ordered[np.searchsorted(ordered.cumsum(), (1 - wanted) * ordered.sum())]
        threshold = threshold if rank else positives.min(initial=threshold)
        basis = "if the model's probabilities are right. Too few positives are labelled to check it"
    else:
        raise InputError(
            f"{len(p)} rows are too few to set a threshold for a sensitivity of {wanted:g}. Give "
            f"at least {MIN_ROWS}, or assign threshold_ yourself."
        )
    # Rounded down, so that it is no row's own probability, and still catches that row.
    odds = np.floor(20 * special.logit(np.clip(threshold, 1e-300, 1 - 1e-15)) - 0.01) / 20
    threshold = float(special.expit(odds))
    return threshold, (
        f"The second class is predicted from a probability of {threshold:.3g}. That is "
        f"{np.mean(p >= threshold):.0%} of these rows. It should catch {wanted:.0%} of the "
        f"positives, {basis}."
    )
