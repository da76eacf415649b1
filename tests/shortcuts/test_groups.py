"""Ten visits of one patient are one patient's worth of evidence."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

from cmbrl import CMBRLClassifier, InputError, MarkovBlanketSelector, check_invariance
from tests.support import QUICK, notes_of


def visits(seed, discrete, slopes=(1, 1, 1), counts=(10, 10, 10), patients=60):
    """Predictions, labels, domains and patients. A patient's visits are nearly alike."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(3), patients)
    who = np.repeat(np.arange(len(site)), np.array(counts)[site])
    score = rng.normal(size=len(site))[who] + 0.1 * rng.normal(size=len(who))
    y = np.array(slopes)[site[who]] * score + rng.logistic(size=len(site))[who]
    return (special.expit(score), y > 0, site[who], who) if discrete else (score, y, site[who], who)


@pytest.mark.parametrize("counts", [(10, 10, 10), (1, 3, 20)])
@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.slow
def test_the_check_keeps_its_level_with_groups_and_loses_it_without(discrete, counts):
    runs = [visits(seed, discrete, counts=counts) for seed in range(100)]
    grouped = np.array([check_invariance(*run).p_value for run in runs])
    assert (grouped < 0.05).mean() <= 0.1
    assert 0.3 < np.median(grouped) < 0.7
    assert np.mean([check_invariance(*run[:3]).p_value < 0.05 for run in runs[:30]]) > 0.25


@pytest.mark.parametrize("discrete", [False, True])
def test_a_real_difference_is_still_found_and_each_domain_is_described(discrete):
    result = check_invariance(*visits(0, discrete, slopes=(0.3, 1, 2.5), patients=400))
    assert result.p_value < 1e-6
    assert result.domains["slope"].tolist() == pytest.approx([0.3, 1, 2.5], abs=0.4)
    assert result.domains[["rows", "groups", "tested"]].iloc[0].tolist() == [4_000, 400, True]


def test_probabilities_may_come_as_one_column_or_all_and_with_exact_zeros():
    p, y, site, _ = visits(0, True, counts=(1, 1, 1))
    p, names = p.round(1), np.where(y, "yes", "no")
    whole = check_invariance(pd.DataFrame({"no": 1 - p, "yes": p}), names, site)
    assert check_invariance(p, y, site).p_value == pytest.approx(whole.p_value)
    assert whole.p_value > 0.01


@pytest.mark.parametrize("discrete", [False, True])
def test_small_domains_are_pooled_and_one_too_small_is_listed_as_untested(discrete):
    p, y, site, who = visits(0, discrete)
    result = check_invariance(p, y, np.where(who < 4, 9, site), who)
    assert result.domains["tested"].to_dict() == {"0": True, "1": True, "2": True, "9": False}
    pooled = check_invariance(p, y, np.where(who < 24, 7 + who % 3, site), who)
    assert pooled.domains["tested"].all()
    assert (pooled.degrees, pooled.domains.loc["7":, "slope"].nunique()) == (3, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"domains": ["a"] * 1_800}, "needs two domains"),
        ({"prediction": np.ones((1_800, 2))}, "add up to 1"),
        ({"prediction": np.ones(5)}, "1,800 rows"),
        ({"prediction": np.full(1_800, np.nan)}, "missing"),
        ({"prediction": ["yes"] * 1_800}, "no class 'yes'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    given = dict(zip(("prediction", "y", "domains", "groups"), visits(0, True), strict=True))
    with pytest.raises(InputError, match=message):
        check_invariance(**given | change)


def patients(seed, columns=12):
    rng, who = np.random.default_rng(seed), np.repeat(np.arange(300), 10)
    x = rng.normal(size=(300, columns))
    y = x[:, 0] + rng.normal(size=300) > 0
    return x[who] + 0.05 * rng.normal(size=(len(who), columns)), y[who], who


def test_the_blankets_tests_count_groups():
    def selected(grouped):
        selector = MarkovBlanketSelector(params=QUICK, random_state=0)
        found = [selector.fit(x, y, who if grouped else None).blanket_ for x, y, who in runs]
        assert all(0 in blanket for blanket in found)
        return sum(map(len, found)) - len(found)

    runs = [patients(seed) for seed in range(4)]
    assert selected(grouped=True) <= 1
    assert selected(grouped=False) > 8


@pytest.mark.parametrize("seed", range(4))
def test_identical_domains_with_ten_visits_a_patient_are_invariant(seed):
    x, y, who = patients(seed, columns=4)
    model = CMBRLClassifier(params=QUICK, random_state=0).fit(x, y, who % 3, who)
    assert model.invariance_["status"] == "invariant"


def test_groups_that_are_the_domains_leave_the_tests_their_power():
    x, y, who = patients(0)
    model = CMBRLClassifier(params=QUICK, random_state=0)
    assert "only 3 training groups" in notes_of(lambda: model.fit(x, y, who % 3, who % 3))
    assert 0 in model.blanket_
    assert model.invariance_["status"] != "inconclusive"
