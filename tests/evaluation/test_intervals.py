from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression

from benchmarks.own_data.intervals import SIZES, coverage
from cmbrl.evaluation.comparison import compare, next_domain, predict
from cmbrl.evaluation.intervals import Estimate
from cmbrl.evaluation.scores import Predictions
from cmbrl.inputs.target import Target
from tests.support import rows_of


def drawn(rows, classes, seed=0):
    rng = np.random.default_rng(seed)
    output = rng.normal(size=(rows, classes or 1))
    if classes is None:
        return output, output[:, 0] + rng.normal(size=rows)
    return output, (0.6 * output + rng.gumbel(size=output.shape)).argmax(1)


def predictions(output, y, unit=1.0, weight=None, group=None):
    group = np.arange(len(y)) if group is None else group
    return Predictions(output, y, group, unit, np.ones(len(y)) if weight is None else weight)


def estimates(*arguments):
    return predictions(*arguments).estimates


@pytest.mark.parametrize("classes", [2, 3, None])
def test_a_rows_influence_is_what_leaving_it_out_changes(classes):
    output, y = drawn(600, classes)
    whole = estimates(output, y, 2.0)
    without = [estimates(np.delete(output, i, 0), np.delete(y, i), 2.0) for i in range(12)]
    for name, estimate in whole.items():
        changes = [estimate.value - own[name].value for own in without]
        assert changes == pytest.approx(
            estimate.influence[:12], abs=0.06 * np.abs(changes).max()
        ), name


def test_the_calibration_slope_and_wilsons_interval_equal_their_textbook_values():
    output, y = drawn(2_000, 2)
    found = predictions(output, y).scores()
    slope = LogisticRegression(C=1e9, tol=1e-8).fit(np.diff(output), y).coef_.item()
    assert found["calibration_slope"] == pytest.approx(slope, abs=1e-3)
    wilson = stats.binomtest(round(2_000 * found["accuracy"]), 2_000).proportion_ci(method="wilson")
    assert found["intervals"]["accuracy"] == pytest.approx(list(wilson), abs=1e-4)
    assert found["sensitivity"] == (output.argmax(1)[y == 1] == 1).mean()


def test_copies_of_a_row_in_one_group_narrow_no_interval():
    output, y = drawn(200, 2)
    once = predictions(output, y).scores()["intervals"]
    copies = predictions(output.repeat(5, 0), y.repeat(5), group=np.arange(200).repeat(5))
    for name, ends in copies.scores()["intervals"].items():
        assert ends == pytest.approx(once[name], abs=1e-4)


@pytest.mark.parametrize("copies", [2, 4, 20])
def test_copies_narrow_no_interval_under_unequal_weights(copies):
    """Only light rows are wrong, so the variance looks small and Kish's sample size decides."""
    person = np.arange(80)
    right, weight = (person >= 6) * 1.0, np.where(person < 40, 1.0, 5.0)
    once = Estimate.mean(right, "share", weight=weight).interval(person)
    repeated = Estimate.mean(right.repeat(copies), "share", weight=weight.repeat(copies))
    assert repeated.interval(person.repeat(copies)) == pytest.approx(once)


def test_a_perfect_score_on_few_rows_has_a_wide_interval_and_one_group_has_none():
    y = np.repeat([0, 1], 5)
    found = predictions(np.eye(2)[y], y).scores()
    assert found["intervals"]["auroc"][0] < 0.6
    assert found["calibration_slope"] is None
    alone = predictions(np.eye(2)[y], y, group=0 * y).scores()
    assert set(alone["intervals"].values()) == {None}


def test_equal_groups_get_students_interval_of_their_means():
    values = np.random.default_rng(100).normal(size=(8, 5))
    found = Estimate.mean(values.ravel(), "any").interval(np.arange(8).repeat(5))
    assert found == pytest.approx(list(stats.ttest_1samp(values.mean(1), 0).confidence_interval()))


@pytest.mark.parametrize("sizes", [[9, 5, 3, 1, 1], [100, 80, 2, 2], [10**5, 1, 1]])
def test_the_variance_is_unbiased_and_has_the_degrees_of_its_quadratic_form(sizes):
    h, group = np.array(sizes) / sum(sizes), np.arange(len(sizes))
    found = [Estimate.mean(one, "any", weight=h).variance(group) for one in np.eye(len(h))]
    assert sum(own.value for own in found) == pytest.approx(h @ h, rel=1e-4)
    residuals = np.eye(len(h)) - h
    form = residuals.T @ np.diag(h**2 / (residuals**2).sum(1)) @ residuals
    assert found[0].degrees == pytest.approx(np.trace(form) ** 2 / (form**2).sum(), rel=1e-4)


@pytest.mark.parametrize("task", ["two classes", "numbers"])
@pytest.mark.parametrize("design", list(SIZES)[2:])
def test_each_metric_and_difference_covers_with_unequal_groups_or_weights(task, design):
    assert min(coverage(task, design, 100, runs=100, population=30_000).values()) >= 0.9


def test_a_sweeps_average_and_difference_cover_with_unequal_groups():
    rng, group = np.random.default_rng(100), np.repeat(np.arange(32), [100, 80] + [2] * 30)
    covered = []
    for _ in range(200):
        results = {
            method: {
                u: {0: predictions(rng.normal(size=(32, 1))[group], 0.0 * group, group=group)}
                for u in "ab"
            }
            for method in ("one", "alike")
        }
        found = compare(results, "mean_error", higher_is_better=True, best="one")
        (difference,) = found["differences"].values()
        both = (found["scores"]["one"]["average"], difference["here"])
        covered.append([np.prod(own["intervals"]["mean_error"]) < 0 for own in both])
    assert np.mean(covered, 0).min() > 0.92


def test_the_forecast_covers_a_new_domain_with_unequal_groups_and_weights():
    rng, covered = np.random.default_rng(100), []
    for _ in range(200):
        sizes = np.ceil(rng.lognormal(1, 1.5, 5 * 20)).astype(int)
        group, weight = np.repeat(np.arange(100), sizes), rng.lognormal(0, 1, sizes.sum())
        error = rng.normal(0, 0.3, 5)[group // 20] + rng.normal(size=100)[group]
        rows = replace(
            rows_of(error[:, None], 0.0 * group),
            u=torch.tensor(group // 20),
            group=torch.tensor(group),
            weight=torch.tensor(weight),
            domains=[*"abcde"],
        )
        found = next_domain(rows.take(rows.u < 4), True, Target(None, 0, 1))
        low, high = found["intervals"]["mean_error"]
        covered.append(low < np.average(error[group >= 80], weights=weight[group >= 80]) < high)
    assert np.mean(covered) > 0.92


def test_perfect_scores_on_few_rows_do_not_make_a_forecast_certain():
    y = np.arange(48) % 2
    rows = replace(rows_of(np.eye(2)[y], y), u=torch.arange(48) // 16, domains=[*"abc"])
    found = next_domain(rows, True, Target([0, 1]))
    for name in ("accuracy", "auroc"):
        low, high = found["intervals"][name]
        assert low < found["per_domain"]["a"]["intervals"][name][0] < 0.999 < high


@pytest.mark.parametrize("domains", [3, 10])
def test_the_interval_for_a_new_domain_covers_95_of_100(domains):
    rng, covered = np.random.default_rng(0), []
    for *seen, new in rng.normal(0, (0.2**2 + 0.05**2) ** 0.5, (1_000, domains + 1)):
        low, high = predict([(value, 0.05**2) for value in seen], "any")[1]
        covered.append(low < new < high)
    assert 0.93 < np.mean(covered) < 0.985


def test_methods_are_averaged_over_the_same_domains_and_only_a_real_difference_counts():
    def runs(noise, seed, domains):
        rng, found = np.random.default_rng(seed), {}
        for number, name in enumerate(domains):
            output, y = drawn(400, None, number)
            noisy = output + noise * rng.normal(size=(400, 1))
            found[name] = {0: predictions(noisy, y, unit=1 + 9 * (name == "c"))}
        return found

    found = compare(
        {"poor": runs(1, 12, "ab"), "one": runs(0.2, 10, "abc"), "alike": runs(0.2, 11, "abc")},
        "rmse",
        higher_is_better=False,
        best="one",
    )
    assert (found["best"], list(found["scores"])[-1]) == ("one", "poor")
    assert found["differences"]["poor"]["wins"] == 2
    assert found["domains"] == ["a", "b"]
    assert found["scores"]["one"]["average"]["rmse"] == pytest.approx(1.02, abs=0.05)
    alike, poor = (
        found["differences"][name]["here"]["intervals"]["rmse"] for name in ("alike", "poor")
    )
    assert alike[0] < 0 < alike[1]
    assert poor[1] < 0
