"""`examine` and `balancing_weights`, on models whose faults are known."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from cmbrl import InputError, Words, balancing_weights, check_invariance, examine
from tests.concepts.cases import WORDS_ALONE, as_files, biographies, tinted, worst_group
from tests.support import notes_of

TEXT = {"data.text": ["text"]}


def of_words(table, weight=None):
    model = make_pipeline(CountVectorizer(), LogisticRegression())
    return model.fit(table["text"], table["job"], logisticregression__sample_weight=weight)


def honest(seed, rows=1_000):
    """Inputs, labels, and the true probabilities."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(rows, 3)), columns=[*"abc"])
    p = special.expit(2 * x["a"] - x["b"] - 1)
    return x, (rng.random(rows) < p).astype(int), p


def test_a_model_of_biographies_is_examined_cured_and_compared():
    table, new = biographies(), biographies(seed=101)
    weights = balancing_weights(table[["text"]], table["job"], Words("he", "she"), params=TEXT)
    before, after = (of_words(table, w).predict_proba(new["text"]) for w in (None, weights))
    found = examine(before, new[["text"]], new["job"], new[["sex"]], params=TEXT)
    assert found.reliance["name"][0] in ("he", "she", "sex")
    of_sex = found.groups.query("concept == 'sex'")
    assert of_sex["score"].iloc[0] == pytest.approx(
        worst_group(of_words(table).predict(new["text"]), new)
    )
    assert set(of_sex.query("worse")[["label", "value"]].sum(axis=1)) == {"nurseM", "surgeonF"}
    assert found.groups["score"].is_monotonic_increasing

    both = examine(after, new[["text"]], new["job"], new[["sex"]], params=TEXT, baseline=before)
    worst = both.groups.query("concept == 'sex'").nsmallest(1, "baseline").iloc[0]
    assert worst["baseline"] == of_sex["score"].iloc[0]
    assert worst["difference"] == pytest.approx(worst["score"] - worst["baseline"])
    assert worst["difference_low"] > 0.1
    assert not both.groups.query("concept == 'sex'")["worse"].any()
    shortcut = both.reliance.query("name in ('he', 'she', 'sex')")
    assert shortcut["baseline_share"].sum() > 0.5 > 0.1 > shortcut["share"].sum()
    assert both.scores.loc["accuracy", "difference_high"] < 0, "Here the shortcut still pays."


def test_an_honest_model_seldom_has_a_group_called_worse():
    alarms = 0
    for seed in range(20):
        x, y, p = honest(seed)
        ward = np.random.default_rng(seed + 100).choice([*"pqrstu"], len(y))
        alarms += examine(p, x, y, ward).groups["worse"].any()
    assert alarms <= 3


def test_a_column_that_the_model_gets_wrong_has_a_worse_group():
    x, y, _ = honest(100, 4_000)
    groups = examine(special.expit(2 * x["a"] - x["b"] + 2 * x["c"]), x, y).groups
    assert "c" in set(groups.query("worse")["concept"])


def test_repeated_people_widen_the_intervals_and_weights_move_the_scores():
    x, y, p = honest(100, 300)
    once, rows = examine(p, x, y).groups, np.arange(300).repeat(5)
    often = examine(p.to_numpy()[rows], x.to_numpy()[rows], y.to_numpy()[rows], groups=rows).groups
    widths = [(own["high"] - own["low"]).median() for own in (once, often)]
    assert widths[1] == pytest.approx(widths[0], rel=0.15)
    weight = np.where((p > 0.5) == y, 1, 0) + 0.0
    with pytest.warns(UserWarning, match="of weight zero"):
        assert examine(p, x, y, sample_weight=weight).scores.loc["accuracy", "score"] == 1


def test_numbers_get_their_errors_and_domains_the_check():
    rng = np.random.default_rng(100)
    x, site = rng.normal(size=(2_000, 2)), np.resize(["north", "south"], 2_000)
    y = x[:, 0] * np.where(site == "north", 1, 0.6) + 0.3 * rng.normal(size=2_000)
    found = examine(x[:, 0], x, y, domains=site)
    assert found.reliance[["name", "towards"]].to_numpy().tolist() == [["x0", "higher"]]
    assert found.invariance.p_value == check_invariance(x[:, 0], y, site).p_value < 1e-6
    never = examine(x[:, 0], x, y, domains=site, params={"predictor.check_level": 1e-300})
    assert ("differently" in repr(found), "differently" in repr(never)) == (True, False)
    south = found.groups.query("value == 'south' and label.isna()").iloc[0]
    assert south["worse"]
    assert south["score"] == pytest.approx(np.abs(y - x[:, 0])[site == "south"].mean())


def test_an_attribute_is_named_beside_an_embedding_that_holds_it():
    rng = np.random.default_rng(100)
    sex = rng.choice(["F", "M"], 1_000)
    direction = rng.normal(size=64)
    x = np.outer(sex == "F", direction) + 0.3 * rng.normal(size=(1_000, 64))
    found = examine(x @ direction, x, attributes=pd.Series(sex, name="sex"))
    assert found.reliance[["name", "kind"]].to_numpy().tolist() == [["sex", "attribute"]]
    assert found.groups.empty
    assert found.scores.empty


def test_images_are_measured_and_an_unreadable_one_keeps_the_others_in_step(tmp_path):
    x, y, is_red = tinted(200)
    paths = as_files(x, tmp_path / "images")
    (tmp_path / "images/0.png").write_bytes(b"torn")
    with pytest.warns(UserWarning, match="Skipped 1 row|Cannot read"):
        found = examine(0.1 + 0.8 * is_red, paths, y, params={"images.backbone": "none"})
    assert (found.reliance["name"][0], found.reliance["share"][0] > 0.9) == ("colour", True)
    assert found.groups["score"][:2].tolist() == [0, 0]
    found.save(tmp_path / "out")
    assert (tmp_path / "out/examination.html").read_text().count("<img") >= 8
    assert json.loads((tmp_path / "out/metrics.json").read_bytes())["rows"] == 200


def test_every_spelling_of_a_prediction_gives_the_same_groups():
    x, y, p = honest(100)
    y = y.map({0: "survived", 1: "died"})
    spellings = [
        (np.c_[p, 1 - p], {}),
        (pd.DataFrame({"survived": 1 - p, "died": p}), {}),
        (p.rename("probability_died"), {}),
        (p.to_numpy(), {"params": {"data.positive": "died"}}),
        (np.c_[1 - p, p].tolist(), {"classes": ["survived", "died"]}),
        (np.where(p > 0.5, "Died", "Survived"), {}),
    ]
    found = [examine(own, x, y, **more).groups for own, more in spellings]
    found = [own.query("concept == 'a'").set_index(["label", "value"])["score"] for own in found]
    assert all(own.to_dict() == found[0].to_dict() for own in found)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p, y: {"prediction": p[1:]}, r"X has 1,000 rows, and prediction the shape \(999"),
        (lambda p, y: {"prediction": p[::-1]}, "in another order"),
        (lambda p, y: {"prediction": p.to_numpy()[::-1]}, "in another order than the rows"),
        (lambda p, y: {"prediction": np.c_[p, 1 - p]}, "run against the labels"),
        (lambda p, y: {"prediction": np.c_[p, p]}, "add up to 1"),
        (lambda p, y: {"prediction": 0 * p + 0.3}, "the same in every row"),
        (lambda p, y: {"prediction": p.mask(p.index == 3)}, "prediction is missing .* in row 4 "),
        (lambda p, y: {"prediction": special.logit(p)}, "two classes, so prediction must"),
        (lambda p, y: {"attributes": y.map({0: "well", 1: "ill"})}, "repeats the label"),
        (lambda p, y: {"baseline": np.c_[p, 1 - p, 0 * p], "y": None}, "One model predicts"),
    ],
)
def test_bad_input_is_named(change, message):
    x, y, p = honest(100)
    with pytest.raises(InputError, match=message):
        examine(**{"prediction": p, "X": x, "y": y} | change(p, y))


@pytest.mark.parametrize("kind", ["category", "number", "mostly unknown", "column"])
def test_under_the_weights_the_label_is_independent_and_keeps_its_rate(kind):
    rng = np.random.default_rng(100)
    y = (rng.random(4_000) < 0.25).astype(int)
    s = 1.5 * y + rng.normal(size=len(y))
    s = s if kind == "number" else (s > 0.75).astype(float)
    x = pd.DataFrame({"cause": y + rng.normal(size=len(y)), "s": s})
    given = {"column": "s", "mostly unknown": np.where(np.arange(len(y)) < 200, s, np.nan)}
    weights = balancing_weights(x, y, given.get(kind, s))

    def correlation(values):
        return (c := np.cov(values, y, aweights=weights))[0, 1] / np.sqrt(c[0, 0] * c[1, 1])

    assert abs(correlation(s)) < 0.05 < 0.3 < correlation(x["cause"])
    assert (weights.mean(), weights @ y / len(y)) == pytest.approx((1, y.mean()), abs=1e-4)
    assert weights.effective_rows == pytest.approx(len(y) / np.mean(weights**2))
    assert type(2 * weights) is np.ndarray


def test_too_few_counter_examples_are_reported_and_rows_stay_in_step():
    table = biographies(agreement=0.99)
    own = np.arange(len(table)) % 10 > 0

    def weights():
        given = table[["text"]], table["job"], table["sex"]
        return balancing_weights(*given, params=WORDS_ALONE, sample_weight=own)

    assert "Too few rows go against the nuisance" in notes_of(weights)
    with pytest.warns(UserWarning, match="."):
        assert ((weights() > 0) == own).all()
    with pytest.raises(InputError, match="no nuisance"):
        balancing_weights(table[["text"]], table["job"], None)
