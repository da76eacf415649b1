"""A shortcut that the user names is not leant on, with no domains and few known rows."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.neighbors import KNeighborsClassifier

from benchmarks.nuisance.planted import LEAKS, leaking
from benchmarks.own_data.peers import predictions
from cmbrl import CMBRLClassifier, CMBRLRegressor, InputError, load
from cmbrl.report.run_summary import summary_lines
from cmbrl.steps.job import Job
from tests.support import notes_of, quick

SHORT = {"blanket.test": "none", "predictor.max_steps": 300}
BEST = special.ndtr(1)
"""The accuracy from the honest column alone, in every group."""


def scans(rows, agreement, seed=100, rate=0.5):
    """The scanner agrees with the label that often, and shows in two columns."""
    rng = np.random.default_rng(seed)
    y = 1 * (rng.random(rows) < rate)
    scanner = np.where(rng.random(rows) < agreement, y, 1 - y)
    x = pd.DataFrame(rng.normal(size=(rows, 4)), columns=["lesion", "grain", "tint", "noise"])
    x["lesion"] += 2 * y - 1
    x[["grain", "tint"]] += np.outer(2 * scanner - 1, [2, -1.5])
    return x, y, np.array(["old", "new"], dtype=object)[scanner]


X, Y, SCANNER = scans(3_000, 0.9)
NEW = scans(6_000, 0.5, seed=101)


def worst_group(model):
    x, y, scanner = NEW
    return pd.Series(model.predict(x) == y).groupby([y, scanner]).mean().min()


def first(known):
    return np.where(np.arange(len(Y)) < known, SCANNER, None)


@cache
def fitted(known, learner="linear"):
    model = CMBRLClassifier(learner=learner, params=SHORT, random_state=0)
    return model.fit(X, Y, nuisance=first(known) if known else None)


@pytest.mark.parametrize(
    ("known", "learner"),
    [(3_000, "linear"), (60, "linear"), (200, "auto"), (200, "boosting"), (200, "network")],
)
def test_the_worst_group_nears_what_the_honest_column_gives(known, learner):
    assert worst_group(fitted(0)) < 0.55
    assert worst_group(fitted(known, learner)) > BEST - 0.09


def test_a_learner_that_takes_no_weights_serves_too():
    model = CMBRLClassifier(learner=KNeighborsClassifier(40), params=SHORT, random_state=0)
    assert worst_group(model.fit(X, Y, nuisance=SCANNER)) > BEST - 0.12


def test_it_is_listed_and_stored_and_never_needed(tmp_path):
    model = fitted(60)
    (row,) = model.shortcuts_.itertuples()
    assert (row.name, row.kind, row.removed) == ("nuisance", "nuisance", True)
    assert row.cost > 0.5
    model.save(tmp_path)
    assert load(tmp_path).predict_proba(NEW[0]).tolist() == model.predict_proba(NEW[0]).tolist()


def test_probabilities_keep_the_training_base_rate():
    x, y, scanner = scans(4_000, 0.9, rate=0.15)
    model = CMBRLClassifier(learner="linear", params=SHORT, random_state=0)
    new = scans(20_000, 0.5, seed=101, rate=0.15)[0]
    p = model.fit(x, y, nuisance=scanner).predict_proba(new)[:, 1]
    assert p.mean() == pytest.approx(0.15, abs=0.025)


def test_a_named_column_is_no_feature_and_its_proxies_are_not_leant_on():
    params = SHORT | {"data.nuisance": ["Scanner"]}
    model = CMBRLClassifier(learner="linear", params=params, random_state=0)
    assert worst_group(model.fit(X.assign(scanner=SCANNER), Y)) > BEST - 0.06


def test_several_nuisances_and_a_shortcut_that_domains_show_are_all_removed():
    rng, domain = np.random.default_rng(0), np.arange(len(Y)) % 3
    age = rng.normal(Y, 1)
    x = X.assign(planted=rng.normal(np.array([1.6, 1, 0.3])[domain] * (2 * Y - 1)), grey=age)
    model = CMBRLClassifier(learner="linear", params=SHORT, random_state=0)
    model.fit(x, Y, domain, np.arange(len(Y)) // 3, nuisance=pd.DataFrame({"a": SCANNER, "b": age}))
    assert model.shortcuts_.query("removed")["name"].tolist() == ["a", "b", "planted"]
    assert not {"grey", "planted"} & set(model.get_feature_names_out())


def test_a_coin_costs_nothing():
    model = CMBRLClassifier(learner="linear", params=SHORT, random_state=0)
    model.fit(X, Y, nuisance=np.random.default_rng(0).random(len(Y)) < 0.5)
    x, y, _ = scans(6_000, 0.9, seed=101)
    assert model.score(x, y) > fitted(0).score(x, y) - 0.01


@pytest.mark.parametrize("classes", [2, None])
@pytest.mark.parametrize("leak", LEAKS)
def test_a_number_that_leaks_into_the_columns_is_taken_out(leak, classes):
    split, honest, s = leaking(leak, classes, 5_000, 100)

    def skill(own, nuisance=None):
        kind, seen = CMBRLClassifier if classes else CMBRLRegressor, own.seen
        model = kind(learner="linear", params=SHORT, random_state=0)
        model.fit(own.x[seen], own.y[seen], nuisance=nuisance)
        return own.scores(predictions(model, own))["skill"]

    plain = skill(split)
    assert skill(split, s[split.seen]) - plain > 0.8 * (skill(honest) - plain) > 0.2


def test_a_texts_score_does_not_lean_on_it():
    rng = np.random.default_rng(0)

    def texts(y, scanner):
        said = np.where(rng.random(len(y)) < 0.8, y, 1 - y)
        filler = rng.choice([f"word{i}" for i in range(40)], (len(y), 3))
        words = np.column_stack([np.array(["bad", "good"])[said], scanner, filler])
        return pd.DataFrame({"note": [" ".join(row) for row in words]})

    params = SHORT | {"data.text": ["note"], "data.text_backbone": "none"}
    model = CMBRLClassifier(learner="linear", params=params, random_state=0)
    x, (_, y, scanner) = texts(Y, SCANNER), NEW

    def worst(nuisance):
        right = model.fit(x, Y, nuisance=nuisance).predict(texts(y, scanner)) == y
        return pd.Series(right).groupby([y, scanner]).mean().min()

    assert worst(None) < 0.3
    assert worst(first(200)) > 0.7


def test_adapt_puts_it_back_to_use_where_it_still_tells():
    x, y, _ = scans(3_000, 0.03, seed=102)
    model = fitted(3_000)
    adapted = model.adapt(x[:1_500], np.where(np.arange(1_500) < 100, y[:1_500], None))
    assert adapted.score(x[1_500:], y[1_500:]) > model.score(x[1_500:], y[1_500:]) + 0.06
    assert not adapted.shortcuts_["removed"].any()


@pytest.mark.parametrize(
    ("nuisance", "message"),
    [
        (["a"] * len(Y), "is constant"),
        (np.array(["no", "yes"])[Y], "repeats the label"),
        (3.0 * Y, "repeats the label"),
        (first(12), "is known in .* of the rows"),
        ([None] * len(Y), "is known in 0 of the rows"),
        (SCANNER[:-1], "and nuisance 2,999"),
        ([f"id{i}" for i in range(len(Y))], "must be a number, or have a few categories"),
        ("scanner", "There is no column 'scanner'"),
    ],
)
def test_a_bad_nuisance_is_refused(nuisance, message):
    with pytest.raises(InputError, match=message):
        CMBRLClassifier("linear").fit(X, Y, nuisance=nuisance)


def test_an_empty_group_is_named_and_blows_nothing_up():
    kept = (Y == 0) | (SCANNER == "new")
    model = CMBRLClassifier(learner="linear", params=SHORT, random_state=0)
    notes = notes_of(lambda: model.fit(X[kept], Y[kept], nuisance=SCANNER[kept]))
    assert "class '1' has nuisance = 'old', so there the two cannot be told apart" in notes
    x, y, scanner = NEW
    assert model.score(x[scanner == "new"], y[scanner == "new"]) > BEST - 0.04


def test_one_that_the_inputs_do_not_show_is_said_to_be_unlearnt():
    coin = np.where(np.arange(len(Y)) < 60, np.random.default_rng(0).integers(2, size=len(Y)), None)
    model = CMBRLClassifier(learner="linear", params=SHORT, random_state=0)
    assert "could not be learnt" in notes_of(lambda: model.fit(X, Y, nuisance=coin))
    assert not model.shortcuts_["removed"].any()


def test_the_metrics_give_each_group_before_and_after(tmp_path):
    parts = {"seen": (X, Y, first(1_000)), "new": NEW}
    table = pd.concat(x.assign(y=y, scanner=s, site=site) for site, (x, y, s) in parts.items())
    table.to_csv(tmp_path / "t.csv", index=False)
    data = {"source": str(tmp_path / "t.csv"), "target": "y", "domain": "site"}
    data |= {"test_domain": "new", "nuisance": ["scanner"]}
    job = Job(quick({"data": data, "predictor.learner": "linear"})).run_all()
    metrics = job.evaluation.metrics
    own = metrics["nuisances"]["scanner"]
    assert own["probe"]["quality"] > 0.98
    assert sum(group["rows"] for group in own["validation"]["groups"]) == 1_000

    answers = job.evaluation.outputs["test"].softmax(1)[:, 1].numpy() >= own["threshold"]
    right = pd.Series(answers == NEW[1]).groupby([NEW[1].astype(str), NEW[2]]).mean()
    groups = {(group["label"], group["value"]): group for group in own["test"]["groups"]}
    assert {key: group["after"] for key, group in groups.items()} == pytest.approx(right.to_dict())
    low, high = groups["0", "new"]["intervals"]["after"]
    assert high - low == pytest.approx(4 * (BEST * (1 - BEST) / 1_500) ** 0.5, rel=0.2)
    assert own["test"]["worst"]["before"] < 0.55
    assert metrics["test"]["worst_group_accuracy"] == own["test"]["worst"]["after"] == right.min()
    lines = " ".join(summary_lines(metrics, "m"))
    assert f"{right.min():.1%}" in lines
    assert f"{own['test']['worst']['before']:.1%}" not in lines
    assert own["reliance"]["after"] < own["reliance"]["tolerance"] < 0.1 < own["reliance"]["before"]
