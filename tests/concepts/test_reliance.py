"""What a prediction relies on, where the answer is known."""

import numpy as np
import pandas as pd
import pytest

from cmbrl import CMBRLClassifier, CMBRLRegressor, load
from cmbrl.concepts import properties, scores
from cmbrl.concepts.phrases import vocabulary
from cmbrl.concepts.reliance import find_reliance, unexplained
from cmbrl.params.concepts import Concept
from cmbrl.utils.groups import Design
from tests.concepts.cases import WORDS_ALONE, biographies, tinted
from tests.support import QUICK

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def search(output, x, design=None, classes=None):
    concepts = scores.phrases([f"c{i}" for i in range(x.shape[1])], x)
    return find_reliance(output.reshape(len(x), -1), concepts, design or Design.of(len(x)), classes)


def test_the_shares_are_those_of_the_variance_and_a_proxy_is_left_out():
    rng = np.random.default_rng(100)
    x = rng.normal(size=(4_000, 50))
    x[:, 2] = x[:, 0] + 0.3 * x[:, 2]
    found = search(3 * x[:, 0] - 2 * x[:, 1] + 3**0.5 * rng.normal(size=len(x)), x)
    assert [(own.name, own.towards) for own in found] == [("c0", "higher"), ("c1", "lower")]
    shares = [*(own.share for own in found), unexplained(found)]
    assert shares == pytest.approx([9 / 16, 4 / 16, 3 / 16], abs=0.03)


@pytest.mark.parametrize("visits", [1, 10])
def test_noise_seldom_relies_on_anything_even_if_people_repeat(visits):
    alarms = 0
    for seed in range(100):
        x = np.random.default_rng(seed).normal(size=(60, 41)).repeat(visits, 0)
        design = Design.of(len(x), np.arange(len(x)) // visits)
        alarms += bool(search(x[:, 0], x[:, 1:], design))
    assert alarms <= 11, "A level of 5% gives more once in 250 times."


def test_each_concept_speaks_for_its_class():
    x = np.random.default_rng(100).normal(size=(1_000, 3))
    found = search(x * [3, 2, 1], x, classes=["a", "b", "c"])
    assert [(own.name, own.towards) for own in found] == [("c0", "a"), ("c1", "b"), ("c2", "c")]


def test_a_table_s_columns_count_with_their_curves_and_categories(tmp_path):
    rng = np.random.default_rng(100)
    x = pd.DataFrame({"age": rng.normal(size=1_500), "idle": rng.normal(size=1_500)})
    x["ward"] = rng.choice([*"abc"], len(x))
    y = x["age"] ** 2 + 1.5 * (x["ward"] == "b") + 0.2 * rng.normal(size=len(x))
    model = CMBRLRegressor(params=QUICK, random_state=0).fit(x, y)
    found = model.reliance_
    assert list(found) == ["name", "kind", "share", "towards", "nuisance"]
    assert found["name"].tolist() == ["age", "ward"]
    assert found["share"].tolist() == pytest.approx([0.8, 0.2], abs=0.1)
    model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(load(tmp_path / "model").reliance_, found)
    again = CMBRLRegressor(params=QUICK, random_state=0).fit(x, y, nuisance=found["nuisance"][1])
    assert "ward" not in again.reliance_["name"].tolist()


def test_a_text_s_words_are_named_unless_few_people_use_them():
    table = biographies()
    table["person"] = np.arange(len(table))
    rare = table.index[table["job"] == "nurse"][:200]
    table.loc[rare, "person"] = rare % 4
    table.loc[rare, "text"] += " Zelda"
    model = CMBRLClassifier("linear", params=QUICK | WORDS_ALONE)
    found = model.fit(table[["text"]], table["job"], groups=table["person"]).reliance_
    first = found.iloc[0]
    assert (first["name"], first["towards"]) in (("she", "nurse"), ("he", "surgeon"))
    assert first["nuisance"] == f"words:{first['name']}"
    assert not found["name"].str.contains("zelda").any()


def test_the_colour_of_small_images_is_named_first():
    x, y, _ = tinted()
    first = CMBRLClassifier("linear", params=QUICK).fit(x, y).reliance_.iloc[0]
    assert (first["name"], first["nuisance"]) == ("colour", "property:colour")
    assert first["share"] > 0.5


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("brightness", lambda x: x + 0.2),
        ("contrast", lambda x: 2 * x - x.mean((1, 2, 3), keepdims=True)),
        ("saturation", lambda x: 2 * x - x.mean(1, keepdims=True)),
        ("sharpness", lambda x: 3 * x - np.roll(x, 1, 2) - np.roll(x, -1, 2)),
    ],
)
def test_a_property_rises_with_what_it_names(name, change):
    x = tinted(50)[0]
    assert (properties.of_pixels(change(x))[name] > properties.of_pixels(x)[name]).mean() > 0.9


def test_every_phrase_of_the_vocabulary_is_distinct_and_can_be_a_nuisance():
    phrases = vocabulary()
    assert len({str(Concept(phrase)) for phrase in phrases}) == len(phrases) > 800
