"""Check the labels of a new domain, most of which may be missing."""

import numpy as np

from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.target import Target
from cmbrl.utils.design import Design
from cmbrl.utils.outputs import expected, normal_scores


def refuse_unmarked_class(y: Array, output: Array, target: Target, design: Design) -> None:
    """Refuse labels whose blanks seem to stand for a class, as in a column of ticks.

    That is so if all labels are the same, or if the model finds a class that none has far more
    likely among the blanks.
    """
    given = ~np.isnan(y)
    if given.all() or not given.any():
        return
    cure = "If so, fill it in. If they are unknown, adapt to the labelled rows alone."
    if len(seen := np.unique(y[given])) == 1:
        raise InputError(
            f"All {given.sum():,} labels are the same and the other rows are blank, so a blank may "
            f"stand for another value. {cure}"
        )
    absent = np.setdiff1d(np.arange(target.classes or 0), seen)
    if len(absent):
        scores = normal_scores(expected(output)[:, absent].sum(1))
        deviation = (
            sum(1 / design[own].counts(scores[own, None]).sum() for own in (given, ~given)) ** 0.5
        )
        blank, labelled = (
            np.average(scores[own], weights=design.weight[own]) for own in (~given, given)
        )
        if blank - labelled > 4 * deviation:
            raise InputError(
                f"No row is labelled {listing(target.label_array()[absent])}, and the blank rows "
                f"look like that, so a blank may stand for it. {cure}"
            )
