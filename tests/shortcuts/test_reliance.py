"""A nuisance is removed however it is coded, what is left is measured, and `transform` has none."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression, Ridge

from cmbrl import CMBRLClassifier, CMBRLRegressor, load
from cmbrl.latent.representation import tags
from cmbrl.shortcuts.nuisance import read_nuisance
from cmbrl.shortcuts.probe import estimate_nuisance
from cmbrl.shortcuts.reliance import ValueEffects
from cmbrl.utils.adjustment import z_scores
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.rows import Rows

SHORT = {"blanket.test": "none", "latent.steps": 100}


def scans(scanners, reverse=False, classes=2, rows=4_000):
    """Each scanner has a tint that goes with a class. The first half of the columns is honest."""
    rng = np.random.default_rng(100 + reverse)
    scanner = rng.integers(scanners, size=rows)
    tint = scanner % (classes or 2)
    if classes:
        suggested = (tint + reverse) % classes
        y = np.where(rng.random(rows) < 0.8, suggested, rng.integers(classes, size=rows))
    else:
        y = rng.normal(2 * (tint ^ reverse))
    columns = np.eye(classes or 2)[:, 1:]
    sign = rng.normal(1.5 * columns[y] if classes else y[:, None])
    return pd.DataFrame(np.c_[sign, rng.normal(3 * columns[tint], 0.5)]).add_prefix("c"), y, scanner


def fit(x, y, *domains, **more):
    kind = CMBRLRegressor if y.dtype.kind == "f" else CMBRLClassifier
    return kind(learner="linear", params=SHORT, random_state=0).fit(x, y, *domains, **more)


def as_rows(x, y, **more):
    x, y, every = torch.tensor(np.asarray(x)).float(), torch.tensor(y), torch.arange(len(y))
    rows = Rows(x, y, 0 * every, every, every, 2, ["all"])
    return replace(rows, **{name: torch.tensor(values) for name, values in more.items()})


CODINGS = {
    "whole numbers": (12, 2, lambda s: s + 101),
    "two serials that print alike": (2, 2, lambda s: s + 1_234_567_001),
    "serials too long for a float": (12, 2, lambda s: [None, *map(int, s[1:] + 10**18)]),
    "200 names": (200, 2, lambda s: [f"s{i}" for i in s]),
    "1,000 numbers": (1_000, 2, lambda s: s),
    "known in 300 rows": (4, 2, lambda s: [f"s{i}" for i in s[:300]] + [None] * (len(s) - 300)),
    "five classes": (200, 5, lambda s: s),
    "a number as the label": (200, None, lambda s: s),
}


@pytest.mark.parametrize(("scanners", "classes", "coding"), CODINGS.values(), ids=CODINGS)
def test_predict_and_transform_near_the_honest_columns(scanners, classes, coding):
    (x, y, scanner), (new, truth, _) = (scans(scanners, own, classes) for own in (False, True))
    model, plain = fit(x, y, nuisance=coding(scanner)), LogisticRegression if classes else Ridge
    honest = x.columns[: x.shape[1] // 2]
    best = plain().fit(x[honest], y).score(new[honest], truth)
    assert plain().fit(x, y).score(new, truth) < best - 0.25
    assert model.score(new, truth) == pytest.approx(best, abs=0.05)
    after = plain().fit(model.transform(x), y).score(model.transform(new), truth)
    assert after == pytest.approx(best, abs=0.05)
    assert model.shortcuts_["removed"].all()


def test_one_that_cannot_be_balanced_is_not_called_removed():
    x, y, scanner = scans(4_000)
    model = fit(x, y, nuisance=scanner)
    assert model.score(*scans(4_000, reverse=True)[:2]) < 0.5
    (found,) = model.shortcuts_.itertuples()
    assert not found.removed
    assert "the model still follows it" in found.evidence


def test_a_column_of_its_codes_is_left_out():
    x, y, scanner = scans(12)
    model = fit(x.assign(scanner=scanner + 100 * (scanner % 2)), y, nuisance=scanner)
    assert model.get_feature_names_out().tolist() == ["c0", "c1"]
    new, truth, _ = scans(12, reverse=True)
    assert LogisticRegression().fit(model.transform(x), y).score(model.transform(new), truth) > 0.72


def test_a_whole_number_with_a_smooth_link_stays_a_number():
    rng = np.random.default_rng(100)
    age = rng.integers(20, 80, 600).repeat(5)
    y = 1 * (rng.logistic(size=600).repeat(5) < (age - 50) / 10)
    visits = as_rows(rng.normal(size=(3_000, 1)), y, group=np.arange(3_000) // 5)
    none = visits.take(torch.arange(0))
    assert (
        read_nuisance("age", pd.Series(age, dtype=float), visits, none, ["0", "1"]).levels is None
    )


def test_a_cost_is_no_ratio_to_nothing():
    x, y, _ = scans(2)
    x["assay"] = np.random.default_rng(0).normal(30 * y)
    (found,) = fit(x, y, nuisance=x["assay"] + 20 * x["c1"]).shortcuts_.itertuples()
    assert np.isnan(found.cost)
    assert "against 100%" in found.evidence


@pytest.mark.parametrize("values", [2, 300])
def test_the_share_is_the_planted_one_under_the_weights(values):
    rng = np.random.default_rng(100)
    value, counts = rng.integers(values, size=10_000), rng.random(10_000) < 0.5
    y = value % 2 ^ (rng.random(10_000) < 0.2)
    planted = value % 2 * counts
    output = y + planted + rng.normal(0, 0.5, 10_000)
    rows = as_rows(output[:, None], y, weight=np.where(counts, 2, 1e-6))
    share = ValueEffects.on_prediction(rows, torch.tensor(value)).share()
    assert share == pytest.approx(planted[counts].var() / output[counts].var(), abs=0.025)


def test_a_persons_rows_are_no_evidence_of_reliance():
    rng, person = np.random.default_rng(100), np.arange(6_000) // 10
    value, y = torch.tensor(person // 3), rng.integers(2, size=6_000)
    rows = as_rows((y + rng.normal(size=600)[person])[:, None], y)
    assert ValueEffects.on_prediction(rows, value).interval()[0] > 0.15
    assert (
        ValueEffects.on_prediction(replace(rows, group=torch.tensor(person)), value).share() < 0.1
    )


@pytest.mark.parametrize("rate", [0.3, 0.5])
def test_a_trace_of_the_honest_signal_in_a_number_is_no_reliance(rate):
    rng = np.random.default_rng(100)
    y, tint, honest = rng.integers(2, size=3_000), rng.random(3_000) < rate, rng.normal(size=3_000)
    number = Nuisance("z0", None, torch.tensor(tint + 0.03 * honest).float())

    def share(output):
        rows = as_rows(output[:, None], y)
        return ValueEffects.on_prediction(rows, number.distinct(rows.origin)).share()

    assert share(y + honest) < 0.03 < 0.3 < share(y + honest + 2 * tint)


def test_a_nuisance_that_is_also_the_group_is_measured():
    x, y, scanner = scans(60)
    rows = as_rows(x[["c1"]], y, group=scanner)
    assert ValueEffects.on_prediction(rows, rows.group).interval()[0] > 0.5
    model = fit(x, y, None, scanner, nuisance=scanner)
    assert model.score(*scans(60, reverse=True)[:2]) > 0.72


def test_copies_of_a_person_and_rows_without_weight_add_no_certainty():
    a, b = torch.tensor(np.random.default_rng(100).normal(size=(2, 200, 1)))
    b, y, copies = b + a / 3, np.zeros(2_000, int), np.arange(2_000) % 200
    once = float(z_scores(a, b, as_rows(a, y[:200])))
    for more in ({"group": copies}, {"weight": np.where(np.arange(2_000) < 200, 10, 1e-9)}):
        again = z_scores(a[copies], b[copies], as_rows(a[copies], y, **more))
        assert float(again) == pytest.approx(once, rel=0.02)


def test_the_probe_learns_from_the_rows_that_count():
    rng = np.random.default_rng(100)
    x, counts = rng.normal(size=(2_000, 2)), np.arange(2_000) % 4 == 0
    s = np.where(np.arange(2_000) < 1_000, np.where(counts, x[:, 0], x[:, 1]), np.nan)
    weight = np.where(counts, 4, 1e-3).astype(np.float32)
    rows = as_rows(x, rng.integers(2, size=2_000), weight=weight, group=np.arange(2_000) // 4)
    found = estimate_nuisance(Nuisance("s", None, torch.tensor(s).float()), rows, [], 0)
    assert np.corrcoef(found.scores[:, 0], x[:, 0])[0, 1] > 0.98
    assert found.probe.quality > 0.95


def test_a_link_that_only_the_weights_make_is_removed():
    (x, y, scanner), (new, truth, other) = (scans(200, own) for own in (False, True))
    both = pd.concat([x, new]), np.r_[y, truth]
    weight = np.repeat([1, 0.01], len(y))
    model = fit(*both, sample_weight=weight, nuisance=np.r_[scanner, other])
    assert model.score(new, truth) > 0.72


def mixed(strengths, seed=100, rows=4_500):
    """A steady source and one whose strength is each domain's own, in many columns."""
    rng, domain = np.random.default_rng(seed), np.arange(rows) % len(strengths)
    y, z = rng.integers(2, size=rows), rng.laplace(size=(rows, 4))
    z[:, :2] += np.c_[np.ones(rows), np.array(strengths)[domain]] * (2 * y[:, None] - 1)
    mixing = np.random.default_rng(0).normal(size=(4, 160))
    return z @ mixing + 0.3 * rng.normal(size=(rows, 160)), y, domain, z[:, 1]


def batch_effect(strengths, seed=100, rows=4_500):
    """A batch effect that follows the label is added to a table's honest columns."""
    rng, domain = np.random.default_rng(seed), np.arange(rows) % len(strengths)
    y = rng.integers(2, size=rows)
    s = rng.normal(np.array(strengths)[domain] * (2 * y - 1))
    x = rng.normal(0.5 * (2 * y[:, None] - 1), size=(rows, 4)) + np.outer(s, [1, -1, 1, -1])
    return pd.DataFrame(x).add_prefix("c"), y, domain, s


def switched(strengths, seed=100, rows=4_500):
    """The nuisance shows in how far a column is from zero, which no projection removes."""
    rng, y = np.random.default_rng(seed), np.arange(rows) % 2
    s = 1 * (rng.normal(strengths[0] * (2 * y - 1), 2) > 0)
    x = {"sign": rng.normal(2 * y), "grain": rng.normal(3 * s * rng.choice([-1, 1], rows), 0.5)}
    return pd.DataFrame(x), y, 0 * y, s


@pytest.mark.parametrize(
    ("data", "is_named"), [(mixed, True), (mixed, False), (batch_effect, False), (switched, True)]
)
def test_no_model_finds_the_shortcut_again_in_transform(data, is_named, tmp_path):
    (x, y, domain, s), (new, truth, *_) = data([2.5, 1.5, 0.7]), data([-2.0], seed=101)
    model = fit(x, y, nuisance=s) if is_named else fit(x, y, domain)
    own, seen, unseen = model.score(new, truth), model.transform(x), model.transform(new)
    assert own > 0.72
    assert seen.shape[1] == len(model.get_feature_names_out())
    for other in (LogisticRegression(), HistGradientBoostingClassifier(max_iter=30, max_depth=3)):
        assert other.fit(seen, y).score(unseen, truth) > own - 0.04
    model.save(tmp_path)
    assert load(tmp_path).transform(new).tolist() == unseen.tolist()


def test_tags_differ_although_the_first_rows_share_a_class():
    y, rngs = np.arange(1_000) // 500, map(np.random.default_rng, range(20))
    latents = [rng.normal(10 * y - 5)[:, None] for rng in rngs]
    found = [tags(as_rows(z, y))[0] for z in latents]
    assert len(set(found)) == 20
    assert tags(as_rows(latents[0] * (1 + 1e-6) + 1e-6, y)) == found[:1]
