"""The probability from which the second of two classes is predicted, for a wanted sensitivity."""

from numbers import Real

import numpy as np

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array

FEWEST_ROWS = 20


def check_sensitivity(sensitivity: object, classes: int | None) -> None:
    if sensitivity is None:
        return
    if not (isinstance(sensitivity, Real) and 0 < float(sensitivity) < 1):
        raise InputError(f"sensitivity must lie between 0 and 1, such as 0.9, not {sensitivity!r}.")
    if classes != 2:
        raise InputError("A threshold for a sensitivity needs a model of two classes.")


def choose_threshold(
    wanted: float, p: Array, labelled: Array, y: Array
) -> tuple[float | None, str]:
    """Choose from the labelled positives if they are enough, and else from the probabilities `p`.

    With n positives, the k-th lowest catches a new one with probability 1 - k / (n + 1).
    """
    positives = np.sort(labelled[y == 1])
    if (rank := int((1 - wanted) * (len(positives) + 1) + 1e-9)) and len(positives) >= 5:
        threshold, basis = positives[rank - 1], f"by the {len(positives):,} labelled positives"
    elif len(p) >= FEWEST_ROWS:
        ordered = np.sort(p)
        threshold = ordered[np.searchsorted(ordered.cumsum(), (1 - wanted) * ordered.sum())]
        basis = "if the model's probabilities are right. Too few positives are labelled to check it"
    else:
        return None, f"{len(p)} rows are too few to set it."
    threshold = float(threshold) * (1 - 1e-5)  # That row itself is caught, however it is rounded.
    flagged = f"That is {np.mean(p >= threshold):.0%} of these rows."
    return threshold, (
        f"The second class is predicted from a probability of {threshold:.3g}. {flagged} "
        f"It should catch {wanted:.0%} of the positives, {basis}."
    )
