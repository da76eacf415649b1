"""`check_invariance` knows which column is which class, or asks."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

from cmbrl import InputError, check_invariance

RNG = np.random.default_rng(0)
LOGITS, SITE = 2 * RNG.normal(size=(900, 3)), np.arange(900) % 3
P, CODES = special.softmax(LOGITS, 1), (LOGITS + RNG.gumbel(size=(900, 3))).argmax(1)
CLASSES = ["low", "medium", "high"]
Y = np.array(CLASSES)[CODES]


def test_classes_come_from_the_argument_the_columns_or_their_sorted_order():
    frame, wanted = pd.DataFrame(P, columns=CLASSES), check_invariance(P, CODES, SITE).p_value
    for found in (
        check_invariance(P, Y, SITE, classes=CLASSES),
        check_invariance(frame, np.char.upper(Y), SITE),
        check_invariance(frame.add_prefix("probability_"), Y, SITE),
        check_invariance(pd.DataFrame(P[:, ::-1], columns=[2, 1, 0]), CODES, SITE),
        check_invariance(frame[sorted(CLASSES)].to_numpy(), Y, SITE),
    ):
        assert found.p_value == pytest.approx(wanted)


def test_one_column_may_be_named_after_the_first_class():
    y = np.where(CODES == 0, "ill", "well")
    slopes = check_invariance(pd.Series(P[:, 0], name="ill"), y, SITE).domains["slope"]
    assert slopes.tolist() == pytest.approx([1, 1, 1], abs=0.3)


@pytest.mark.parametrize(
    ("prediction", "y", "message"),
    [
        (P, Y, "may not be in the order 'high', 'low', 'medium'"),
        (P, np.array(["1", "10", "2"])[CODES], "may not be in the order"),
        (P, 1 + (CODES > 0), "3 columns, and y 2 classes"),
        (pd.DataFrame(P, columns=list("abc")), Y, "no class 'high'"),
        (pd.DataFrame(P), pd.Series(CODES)[::-1], "in another order"),
    ],
)
def test_an_unclear_order_is_refused(prediction, y, message):
    with pytest.raises(InputError, match=message):
        check_invariance(prediction, y, SITE)
