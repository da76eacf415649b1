"""Prediction intervals and sets, against populations whose truth is known."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from cmbrl import CMBRLRegressor, InputError, load
from cmbrl.model.conformal import Conformal
from cmbrl.serving import predictor_of
from tests.new_domain.cases import PARAMS, clinic_model, patients
from tests.support import notes_of, predicted, rows_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def noisy(rows, seed, scale=1.0):
    """The noise is three times as large where `hard` is 1."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"a": rng.normal(size=rows), "hard": rng.integers(0, 2, rows)})
    return x, (5 * x["a"] + scale * (1 + 2 * x["hard"]) * rng.normal(size=rows)).to_numpy()


@cache
def noisy_model():
    return CMBRLRegressor(learner="linear", params=PARAMS, random_state=0).fit(*noisy(4_000, 0))


def covered(ends, y):
    return (ends[:, 0] <= y) & (y <= ends[:, 1])


def calibrated(errors, domain, weight=None):
    """Gives the calibration, and its half-width at 90%."""
    rows = replace(rows_of(np.zeros((len(errors), 1)), errors, domain), weight=weight)
    found = Conformal.fit(np.empty((len(errors), 0)), rows, by_domain=True)
    return found, found.regions(np.empty((1, 0)), np.zeros((1, 1)), 0.9)[0, 1]


@pytest.mark.parametrize("level", [0.6, 0.9])
def test_intervals_hold_their_level_among_easy_and_hard_rows_alike(level):
    x, y = noisy(8_000, 1)
    ends, hard = noisy_model().predict_interval(x, level), x["hard"] == 1
    assert covered(ends, y).mean() == pytest.approx(level, abs=0.025)
    for own in (hard, ~hard):
        assert covered(ends, y)[own].mean() == pytest.approx(level, abs=0.06)
    assert np.ptp(ends[hard], axis=1).mean() > 2.3 * np.ptp(ends[~hard], axis=1).mean()
    np.testing.assert_allclose(noisy_model().predict_interval(x[:1], level), ends[:1], rtol=1e-5)


def test_sets_hold_their_level_are_nested_and_never_empty():
    model, (x, y) = clinic_model(), patients(8_000, 9)
    low, usual, high = (model.predict_set(x, level) for level in (0.3, 0.9, 0.98))
    truth = y[:, None] == model.classes_
    assert usual[truth].mean() == pytest.approx(0.9, abs=0.02)
    assert high[truth].mean() == pytest.approx(0.98, abs=0.01)
    assert (low == (model.predict(x)[:, None] == model.classes_)).all()
    assert (high >= usual).all()


def test_domains_count_alike_and_the_level_holds_on_average_in_a_new_one():
    rng, found = np.random.default_rng(0), []
    domain = np.repeat(np.arange(6), [2_000, 200, 200, 200, 200, 200])
    for _ in range(60):
        shifts = rng.normal(0, 1.5, 6) * (np.arange(6) > 0)  # The largest is the easiest.
        width = calibrated(shifts[domain] + rng.normal(size=len(domain)), domain)[1]
        found.append(np.mean(np.abs(rng.normal(0, 3.25**0.5, 2_000)) <= width))
    assert 0.86 < np.mean(found) < 0.93


def test_weights_calibrate_as_repeated_rows_do():
    errors = np.random.default_rng(0).normal(size=4_000) * np.resize([1, 4], 4_000)
    counts = np.resize([9, 1], 4_000)
    weighted = calibrated(errors, None, torch.tensor(counts / counts.mean()))[1]
    assert weighted == pytest.approx(calibrated(errors.repeat(counts), None)[1], rel=0.03)
    assert weighted < calibrated(errors, None)[1] / 2


@pytest.mark.parametrize("scale", [0.3, 3.0])
def test_fifty_labels_tighten_or_widen_the_intervals_to_the_level(scale):
    x, y = noisy(2_000, 1, scale)
    assert abs(covered(noisy_model().predict_interval(x), y).mean() - 0.9) > 0.09
    adapted = (noisy_model().adapt(*noisy(50, seed, scale)) for seed in range(2, 22))
    found = [covered(own.predict_interval(x), y).mean() for own in adapted]
    assert np.mean(found) == pytest.approx(0.9, abs=0.035)


def test_it_says_what_it_can_promise():
    errors = np.random.default_rng(0).normal(size=900)
    three, nine = (calibrated(errors, np.arange(900) % count)[0] for count in (3, 9))
    assert "3 training domains, where a guarantee takes 9" in three.caveat(0.9)
    assert "only about 68%" in three.caveat(0.9)
    assert nine.caveat(0.9) == ""
    assert "900 independent rows calibrates a level up to 99.7%" in nine.caveat(0.999)
    x, y = noisy(50, 1)
    assert "no domain left out" in notes_of(lambda: noisy_model().predict_interval(x))
    adapted = noisy_model().adapt(x, y)
    assert notes_of(lambda: adapted.predict_interval(x)) == ""
    assert "50 independent labels" in notes_of(lambda: adapted.predict_interval(x, 0.99))


@pytest.mark.parametrize("level", [90, 0, 1, None, "0.9", float("nan")])
def test_a_bad_level_is_refused(level):
    with pytest.raises(InputError, match="level must lie between 0 and 1"):
        noisy_model().predict_interval(noisy(3, 1)[0], level)


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_an_earlier_release_has_no_sets_but_is_scored(release):
    folder = Path(__file__).parents[1] / "releases" / release
    model, table = load(folder / "run"), pd.read_csv(folder / "patients.csv", dtype=str)
    with pytest.raises(InputError, match="Train it again to get them"):
        model.predict_set(table)
    found = model.evaluate(table, model.predict(table))
    assert found.loc["all", "accuracy"] == 1
    assert "coverage" not in found


@pytest.mark.parametrize("numbers", [True, False])
def test_the_command_and_a_served_model_give_what_python_does(numbers, tmp_path):
    model, (x, y) = (noisy_model(), noisy(60, 1)) if numbers else (clinic_model(), patients(60, 1))
    (model := model.adapt(x, y)).save(tmp_path / "model")
    x.to_csv(tmp_path / "new.csv", index=False)
    wanted = model.predict_interval(x, 0.8) if numbers else model.predict_set(x, 0.8)
    columns = ["lower", "upper"] if numbers else ["in_set_ill", "in_set_well"]
    served = predictor_of(str(tmp_path / "model"), ())
    for table in (
        predicted(tmp_path / "model", tmp_path / "new.csv", "--level=0.8"),
        served(x, 0.8),
    ):
        np.testing.assert_allclose(table[columns].astype(float), wanted, atol=1e-5)
    assert columns[0] not in served(x)
