import numpy as np
import pytest

from benchmarks.blanket.graphs import MADE_UP, made_up_case
from cmbrl import InputError, MarkovBlanketSelector

SHORT = {"blanket.max_steps": 700}


@pytest.mark.parametrize("kind", [*MADE_UP, "null"])
@pytest.mark.slow
def test_it_finds_the_true_blanket(kind):
    case = made_up_case(kind, seed=200, rows=3_000, columns=10)
    selector = MarkovBlanketSelector(params=SHORT, random_state=0).fit(case.x, case.y)
    assert set(selector.get_feature_names_out()) == case.blanket


@pytest.mark.parametrize("search", ["algorithm1", "iamb"])
def test_it_keeps_one_of_two_duplicates_and_records_every_test(search):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 3))[:, [0, 0, 1, 2]]
    params = {"blanket.search": search, "blanket.max_steps": 100}
    selector = MarkovBlanketSelector(params=params, random_state=0).fit(
        x, x[:, 0] + rng.normal(size=500)
    )
    assert selector.get_support().tolist() in (
        [True, False, False, False],
        [False, True, False, False],
    )
    tests = selector.tests_
    assert {"latent", "given", "estimate", "p_value", "dependent"} <= set(tests)
    assert set(tests["latent"]) == {0, 1, 2, 3}
    assert tests["p_value"].between(0, 1).all()


def selected(x, y, **arguments):
    selector = MarkovBlanketSelector(0.01, params={"blanket.max_steps": 100}, random_state=0)
    return selector.fit(x, y, **arguments).blanket_.tolist()


def test_weights_undo_a_dependence_that_the_sampling_made():
    """Rows in which the second column agrees with the noise are sampled four times as often."""
    rng = np.random.default_rng(100)
    x, noise = rng.normal(size=(3_000, 3)), rng.normal(size=3_000)
    chance = np.where(x[:, 1] * noise > 0, 1, 0.25)
    drawn = rng.random(len(x)) < chance
    x, y = x[drawn], (x[:, 0] + noise)[drawn]
    assert selected(x, y) == [0, 1]
    assert selected(x, y, sample_weight=1 / chance[drawn]) == [0]


def test_a_patients_visits_count_once_under_weights():
    rng, who = np.random.default_rng(100), np.arange(100).repeat(20)
    x = rng.normal(rng.normal(size=(100, 6))[who], 0.1)
    y, weight = x[:, 0] + rng.normal(size=100)[who], rng.uniform(0.5, 2, 100)[who]
    assert selected(x, y, groups=who, sample_weight=weight) == [0]
    with pytest.raises(InputError, match="only 20 groups"):
        selected(x[:400], y[:400], groups=who[:400])
