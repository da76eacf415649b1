"""The examples of docs/extending.md, and the docstrings of the public names."""

import inspect
import sys

import numpy as np
import pytest
from torch import nn

import cmbrl
from tests.support import QUICK, write_extensions, write_images


@pytest.mark.slow
def test_the_pages_learner_objective_and_backbone_learn_and_are_stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write_images(tmp_path / "photos")
    (example,), found = write_extensions(tmp_path), {}
    exec(example, found)
    for name in ("model", "loaded", "baseline"):
        assert found[name].score(found["paths"], found["labels"]) == 1
    with pytest.raises(cmbrl.InputError, match=r"--trust my_backbone\.ColourMoments"):
        cmbrl.load("model")


def test_the_pages_prior_and_test_decide_and_a_model_loads_without_them(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write_extensions(tmp_path)
    rng = np.random.default_rng(100)
    x = rng.normal(size=(600, 4))
    y = x[:, 0] + 2 * x[:, 1] ** 2 + rng.normal(size=len(x))
    test = {"blanket.test": "my_test:partial_correlation"}
    selector = cmbrl.MarkovBlanketSelector(0.001, params=test, random_state=0).fit(x, y)
    assert selector.blanket_.tolist() == [0], "A linear test cannot see the square."

    def fitted(prior):
        params = QUICK | test | {"latent.encoder": "x", "latent.prior": prior}
        return cmbrl.CMBRLRegressor(learner="linear", params=params, random_state=0).fit(x, y)

    predictions = (model := fitted("my_prior:HeavyTailed")).predict(x)
    assert np.array_equal(predictions, fitted("my_prior:HeavyTailed").predict(x))
    assert not np.array_equal(predictions, fitted("standard").predict(x))
    model.save(tmp_path / "model")
    for name in ("my_prior", "my_test"):
        monkeypatch.setitem(sys.modules, name, None)
    assert np.array_equal(cmbrl.load(tmp_path / "model").predict(x), predictions)


def one_number(z, y, given):
    return 0.5


def no_p_value(z, y, given):
    return 0.5, 2.0


@pytest.mark.parametrize(
    ("key", "path", "message"),
    [
        ("latent.prior", "torch.nn:Linear", "Cannot use the prior"),
        ("latent.prior", "no_such_module:Prior", "Cannot import"),
        ("blanket.test", "math:pi", "is not a function"),
        ("blanket.test", f"{__name__}:one_number", "gave no effect and p-value"),
        ("blanket.test", f"{__name__}:no_p_value", "p = 2.0"),
    ],
)
def test_an_unfit_prior_or_test_is_named(key, path, message):
    x = np.random.default_rng(100).normal(size=(60, 3))
    model = cmbrl.CMBRLRegressor(params=QUICK | {"latent.encoder": "x", key: path})
    with pytest.raises(cmbrl.InputError, match=message):
        model.fit(x, x[:, 0])


def test_an_outside_objective_decides_the_loss():
    class Overestimating(cmbrl.Objective):
        def forward(self, network, batch):
            return batch.risks(network(batch.x) - self.setting.weight).mean(1)

    params = QUICK | {"predictor.weight": 0.5, "predictor.warm_up": 100, "predictor.max_steps": 200}
    Overestimating.warms_up = True
    model = cmbrl.CMBRLRegressor("erm", learner=Overestimating, params=params, random_state=0)
    model.fit([[-1], [1]] * 50, [-1, 1] * 50, [0, 0, 1, 1] * 25)
    assert model.predict([[-1], [1]]) == pytest.approx([-0.5, 1.5], abs=0.15)


class Lengths(nn.Module):
    def forward(self, texts):
        return [[len(text), 10.0] for text in texts]


def test_a_module_may_read_text(tmp_path):
    texts = ["x" * length for length in range(1, 61)]
    model = cmbrl.CMBRLClassifier("linear", backbone=Lengths(), params={"data.text": "t"})
    model.fit(texts, [len(text) > 20 for text in texts]).save(tmp_path)
    loaded = cmbrl.load(tmp_path, trust=[f"{__name__}.Lengths"])
    assert loaded.predict(["y" * 3, "y" * 90]).tolist() == [False, True]


@pytest.mark.parametrize("name", cmbrl.__all__)
def test_each_public_name_and_method_has_an_example(name):
    found = [getattr(cmbrl, name)]
    if inspect.isclass(found[0]) and name != "Objective":
        methods = inspect.getmembers(found[0], inspect.isfunction)
        found += [f for key, f in methods if f.__module__.startswith("cmbrl") and key[0] != "_"]
    assert [item for item in found if ">>>" not in item.__doc__] == []
