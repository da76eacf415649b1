"""Phrases, words and properties as nuisances."""

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open

from cmbrl import CMBRLClassifier, Concept, InputError, Words, load
from cmbrl.concepts.phrases import PhraseModel
from cmbrl.params.concepts import parse_concepts
from tests.concepts.cases import (
    WORDS_ALONE,
    as_files,
    biographies,
    tinted,
    worst_group,
    write_siglip,
)
from tests.support import QUICK, hospital_table, notes_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return write_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    x, y, is_red = tinted(300)
    return as_files(x, tmp_path_factory.mktemp("photographs")), y, is_red


def linear(**params):
    return CMBRLClassifier(learner="linear", params=QUICK | params, random_state=0)


def test_named_words_cannot_change_a_prediction_and_the_worst_group_gains(tmp_path):
    table, new = biographies(), biographies(seed=101, agreement=0.5)
    plain = linear(**WORDS_ALONE).fit(table[["text"]], table["job"])
    model = linear(**WORDS_ALONE).fit(table[["text"]], table["job"], nuisance=Words("he", "SHE"))
    model.save(tmp_path / "model")
    swapped = new["text"].str.replace("^(He|She)", "sHe", regex=True)
    assert (load(tmp_path / "model").predict_proba(swapped) == model.predict_proba(new)).all()
    assert worst_group(plain.predict(new), new) < 0.4 < 0.7 < worst_group(model.predict(new), new)
    assert model.shortcuts_[["name", "removed"]].to_numpy().tolist() == [["words:he,SHE", True]]
    assert model.reliance_["name"][0] in ("ward", "scalpel")


def test_explain_splits_a_text_among_its_words_and_keeps_the_total():
    table = biographies()
    model = linear(**WORDS_ALONE).fit(table[["text"]], table["job"])
    texts = ["She w1 scalpel w2", "He w1 ward w2"]
    found = model.explain(texts)
    assert found["text: she"][0] < 0 < found["text: scalpel"][0]
    assert found["text: ward"][1] < 0 == found["text: she"][1]
    log_odds = np.diff(np.log(model.predict_proba(texts)))[:, 0]
    assert np.diff(found.sum(axis=1)) == pytest.approx(np.diff(log_odds), abs=1e-3)


def test_the_colour_is_removed_by_its_name():
    (x, y, _), (new, truth, _) = tinted(1_500), tinted(seed=101, agreement=0.1)
    plain, model = linear().fit(x, y), linear().fit(x, y, nuisance="property:color")
    assert plain.score(new, truth) + 0.15 < model.score(new, truth)
    assert "colour" not in model.reliance_["name"][:1].tolist()


def test_phrases_are_scored_and_the_stored_model_has_no_text_tower(siglip, photographs, tmp_path):
    paths, y, _ = photographs
    model = linear(**{"images.backbone": siglip, "evaluation.phrases": ["my own"]})
    model.fit(paths, np.array(["low", "high"])[y], nuisance=Concept("a thing", "an other"))
    assert model.shortcuts_["name"].tolist() == ["concept:a thing|an other"]
    model.save(tmp_path / "model")
    for file in (tmp_path / "model/backbone").glob("*.safetensors"):
        with safe_open(file, "pt") as weights:
            assert not any("token" in name for name in weights.keys())  # noqa: SIM118
    assert (load(tmp_path / "model").predict_proba(paths) == model.predict_proba(paths)).all()


@pytest.fixture
def seeing(monkeypatch, photographs):
    """Let the phrase "red" score the true tint, and any other phrase noise."""
    paths, _, is_red = photographs
    tint = dict(zip(paths, is_red, strict=True))

    def scores(self, some, phrases):
        found = np.random.default_rng(0).normal(size=(len(some), len(phrases)))
        found[:, np.equal(phrases, "red")] += 8 * np.array([[tint[path]] for path in some])
        return found.astype(np.float32)

    monkeypatch.setattr(PhraseModel, "scores", scores)


@pytest.mark.usefixtures("seeing")
def test_beside_another_backbone_a_probe_spreads_the_phrases(
    siglip, tmp_path, photographs, monkeypatch
):
    monkeypatch.setattr("cmbrl.concepts.nuisances.SAMPLED_IMAGES", 100)
    (paths, y, _), (new, truth, _) = photographs, tinted(seed=101, agreement=0.1)
    model = linear(**{"images.backbone": "none", "images.phrase_model": siglip})
    new = as_files(new, tmp_path)
    before = model.fit(paths, y).score(new, truth)
    assert model.fit(paths, y, nuisance=Concept("red")).score(new, truth) > before + 0.2


@pytest.mark.usefixtures("seeing")
@pytest.mark.parametrize(("phrase", "source"), [("red", "the phrases"), ("blind", "the labelled")])
def test_a_few_labels_check_a_phrase_and_take_its_place_if_it_is_blind(
    phrase, source, siglip, photographs
):
    paths, y, is_red = photographs
    known = pd.Series(np.where(np.arange(len(y)) < 100, is_red, np.nan), name=phrase)
    model = linear(**{"images.backbone": "none", "images.phrase_model": siglip})
    notes = notes_of(lambda: model.fit(paths, y, nuisance=[Concept(phrase), known]))
    assert f"The other rows are estimated from {source}" in notes
    assert model.shortcuts_["name"].tolist() == [phrase]


@pytest.mark.parametrize(
    ("kind", "nuisance", "message"),
    [
        ("images", Words("he"), "it is about text"),
        ("images", Concept("red"), "no model reads phrases"),
        ("images", "property:domain", "no domains"),
        ("images", "property:smell", "no property 'smell'"),
        ("images", "concept: ", "is empty"),
        ("text", Concept("a woman"), "Name words instead"),
        ("text", "property:colour", "not images"),
        ("text", Words("absent"), "is constant"),
        ("table", Concept("a woman"), "the data are neither"),
        ("labels", Concept("A photo of a nurse"), "repeats the label"),
    ],
)
def test_a_concept_that_cannot_apply_is_refused_before_a_file_is_read(kind, nuisance, message):
    table = biographies(100)
    x, params = {
        "images": ([f"missing/{i}.png" for i in range(100)], {"images.backbone": "none"}),
        "labels": ([f"missing/{i}.png" for i in range(100)], {}),
        "text": (table[["text"]], WORDS_ALONE),
        "table": (hospital_table(100), {}),
    }[kind]
    with pytest.raises(InputError, match=message):
        linear(**params).fit(x, table["job"], nuisance=nuisance)


@pytest.mark.parametrize("concept", [Concept("a b", "c, <d>"), Words("it's", "a|b", "New York")])
def test_a_concept_is_read_back_from_its_text(concept):
    assert parse_concepts([str(concept)]) == [concept]
