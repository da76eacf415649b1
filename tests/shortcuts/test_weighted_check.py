"""`check_invariance` describes the weighted population, and keeps its level under weights."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

from cmbrl import InputError, check_invariance

SITE = np.arange(3_000) % 2


def survey(seed, classes):
    """In both sites' populations half of the people have the slope 1, and the others 0.

    The second site samples the first kind four times as often.
    """
    rng = np.random.default_rng(seed)
    share = np.where(SITE, 0.8, 0.5)
    responds, score = rng.random(len(SITE)) < share, rng.normal(size=len(SITE))
    y, weight = (
        responds * score + rng.logistic(size=len(SITE)),
        np.where(responds, share, 1 - share),
    )
    return (special.expit(score), y > 0, 1 / weight) if classes else (score, y, 1 / weight)


@pytest.mark.parametrize("classes", [False, True])
def test_weights_undo_a_difference_that_the_sampling_made(classes):
    surveys = [survey(seed, classes) for seed in range(100, 200)]
    found = [check_invariance(p, y, SITE, sample_weight=weight) for p, y, weight in surveys]
    p_values = np.array([own.p_value for own in found])
    assert (p_values < 0.05).mean() <= 0.1
    assert 0.35 < np.median(p_values) < 0.65
    slopes = np.mean([own.domains["slope"] for own in found], axis=0)
    assert slopes == pytest.approx([0.44 if classes else 0.5] * 2, abs=0.02)
    assert np.median([check_invariance(p, y, SITE).p_value for p, y, _ in surveys[:10]]) < 0.01


def test_only_ratios_matter_and_zero_leaves_a_row_out():
    prediction, y, weight = survey(100, classes=True)
    site = np.where(np.arange(len(y)) < 500, 2, SITE)
    found = check_invariance(prediction, y, site, sample_weight=1e6 * weight * (site < 2))
    wanted = check_invariance(prediction[500:], y[500:], SITE[500:], sample_weight=weight[500:])
    assert found.p_value == pytest.approx(wanted.p_value, rel=1e-4)
    pd.testing.assert_frame_equal(found.domains, wanted.domains, rtol=1e-4)


@pytest.mark.parametrize("classes", [False, True])
def test_copies_of_a_weighted_person_count_once(classes):
    prediction, y, weight = survey(100, classes)
    who = np.arange(len(y)).repeat(5)
    once = check_invariance(prediction, y, SITE, sample_weight=weight)
    copied = check_invariance(prediction[who], y[who], SITE[who], who, sample_weight=weight[who])
    assert copied.statistic == pytest.approx(once.statistic, rel=0.02)


@pytest.mark.parametrize(
    ("weight", "message"), [(-np.ones(len(SITE)), "is negative in row 0"), ([1, 2], r"\(2,\)")]
)
def test_bad_weights_are_refused(weight, message):
    with pytest.raises(InputError, match=f"sample_weight .*{message}"):
        check_invariance(*survey(100, classes=False)[:2], SITE, sample_weight=weight)
