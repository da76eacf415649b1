from typing import get_args

import numpy as np
import pandas as pd
import pytest
import torch

from cmbrl import CMBRLClassifier, CMBRLRegressor, InputError, load
from cmbrl.params.schema import Method
from tests.support import QUICK, hospital_table

TABLE = hospital_table()
X, Y, DOMAIN = TABLE.drop(columns=["hospital", "disease"]), TABLE["disease"], TABLE["hospital"]


def classifier(method="cmbrl", seed=0, **params):
    return CMBRLClassifier(method, params=QUICK | params, random_state=seed)


@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.parametrize("method", get_args(Method))
def test_every_method_learns_and_predicts_the_same_after_loading(method, regression, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 3))
    y = 5 + x[:, 0] + x[:, 1] if regression else np.where(x[:, 0] + x[:, 1] > 0, "b", "a")
    steps = 300 if method == "causalrep" else 80  # Its head waits for its features.
    params = QUICK | {"predictor.max_steps": steps, "predictor.weight": 0.2, "inference.steps": 30}
    model = (CMBRLRegressor if regression else CMBRLClassifier)(
        method, params=params, random_state=0
    )
    model.fit(x, y, np.arange(300) % 3).save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert model.score(x, y) > 0.7
    np.testing.assert_array_equal(loaded.predict(x), model.predict(x))
    np.testing.assert_array_equal(loaded.transform(x), model.transform(x))
    suffixes = {file.suffix for file in (tmp_path / "model").iterdir()}
    assert suffixes == {".json", ".safetensors", *[".cbm"] * (method in ("boosting", "cmbrl"))}


def test_the_blanket_names_a_tables_columns_and_nothing_else_reaches_the_prediction():
    model = classifier(**{"blanket.lenient": False}).fit(X, Y, DOMAIN)
    assert set(model.get_feature_names_out()) == {
        "age",
        "pain = mild",
        "pain = none",
        "pain = severe",
    }
    np.testing.assert_array_equal(model.predict_proba(X.assign(dose=99)), model.predict_proba(X))


def test_a_seed_decides_everything_and_no_global_one_is_touched():
    before = torch.get_rng_state()
    first, same, other = (
        classifier(seed=seed, **{"latent.encoder": "x"}).fit(X, Y, DOMAIN).predict_proba(X)
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)
    assert torch.get_rng_state().equal(before)


def test_small_images_may_be_tensors_with_their_channels_first_or_last():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200)
    x = rng.random((200, 3, 8, 8)) + y[:, None, None, None]
    first = classifier().fit(torch.tensor(x), torch.tensor(y))
    last = classifier().fit(x.transpose(0, 2, 3, 1), y)
    assert first.score(x, y) == 1
    np.testing.assert_array_equal(
        first.predict_proba(x), last.predict_proba(x.transpose(0, 2, 3, 1))
    )


@pytest.mark.parametrize(
    "labels", [[3, 7], [False, True], ["b", "a"], [pd.Timestamp("2020"), pd.Timestamp("2021")]]
)
def test_labels_come_back_as_they_were_given(labels, tmp_path):
    y = pd.Series([labels[age > 55] for age in X["age"]])
    classifier("erm").fit(X[["age"]], y).save(tmp_path)
    found = load(tmp_path).predict(pd.DataFrame({"age": [30, 79]}))
    assert pd.Series(found).astype(y.dtype).tolist() == labels


def test_an_empty_blanket_predicts_the_base_rate():
    y = np.arange(len(X)) % 4 == 0
    model = classifier(**{"blanket.lenient": False, "blanket.level": 1e-4}).fit(X, y, DOMAIN)
    assert model.transform(X).shape == (len(X), 0)
    assert model.predict_proba(X)[:, 1] == pytest.approx(0.25, abs=0.02)


def test_a_domain_may_lack_a_class():
    y = Y.mask((DOMAIN == "north") & (X["dose"] > 2), "other")
    assert classifier().fit(X, y, DOMAIN).classes_.tolist() == ["no", "other", "yes"]


@pytest.mark.parametrize("encoder", ["identity", "x"])
def test_a_few_rows_and_one_step_are_enough_to_finish(encoder):
    steps = dict.fromkeys(["latent.steps", "blanket.max_steps", "predictor.max_steps"], 1)
    model = classifier(**steps, **{"latent.encoder": encoder}).fit(X[:9], Y[:9], DOMAIN[:9])
    assert model.predict_proba(X).sum(1) == pytest.approx(1)
    assert model.invariance_["status"] == "inconclusive"


def test_one_training_domain_is_warned_of():
    with pytest.warns(UserWarning, match="one training domain"):
        model = classifier().fit(X, Y, ["north"] * len(X))
    assert model.invariance_["status"] == "inconclusive"


@pytest.mark.parametrize(
    ("x", "y", "params", "message"),
    [
        (X, ["yes"] * len(X), {}, "one class"),
        (X.assign(dose=np.inf), Y, {}, "'dose'.*infinite"),
        (X, Y, {"latent.stepz": 1}, "Did you mean 'latent.steps'"),
        (np.zeros((2, 50_001)), [0, 1], {}, "limit is 50,000"),
        (np.zeros((1_001, 1)), range(1_001), {}, "classes, and the limit is 1,000"),
    ],
)
def test_bad_input_is_named(x, y, params, message):
    with pytest.raises(InputError, match=message):
        classifier(**params).fit(x, y)
