"""A user's program for release 0.1.0, which touches each public name. Never edit it to fit."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone

import cmbrl
from cmbrl import (
    CMBRLClassifier,
    CMBRLRegressor,
    InputError,
    MarkovBlanketSelector,
    TrainingError,
    load,
)

SHORT = {"blanket.max_steps": 100, "predictor": {"max_steps": 150, "hidden": 16}}
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(400, 3)), columns=["a", "b", "c"])
site, patient, ill = np.arange(400) % 2, np.arange(400) // 2, X["a"] > 0

assert isinstance(cmbrl.__version__, str)
model = CMBRLClassifier("cmbrl", params=SHORT, device="cpu", random_state=0, verbose=False)
model = clone(model).set_params(random_state=1).fit(X, ill, domains=site, groups=patient)
assert model.score(X, ill) > 0.9
assert model.classes_.tolist() == [False, True]
assert model.predict(X).shape == (400,)
assert model.predict_proba(X).shape == (400, 2)
assert model.transform(X).shape == (400, len(model.blanket_))
assert "a" in model.get_feature_names_out()
assert model.latent_names_ == model.feature_names_in_.tolist() == ["a", "b", "c"]
assert model.n_features_in_ == 3
assert {"latent", "name", "given", "estimate", "p_value", "dependent"} <= set(model.tests_)
assert model.invariance_["status"] == "invariant"
assert 0 < model.invariance_["p_value"] <= 1
assert {"accuracy", "balanced_accuracy", "rows", "per_domain"} <= set(model.validation_)
with tempfile.TemporaryDirectory() as folder:
    model.save(folder=Path(folder, "model"))
    assert (load(Path(folder, "model"), "cpu").predict(X) == model.predict(X)).all()
    assert load(folder=folder, device="cpu").method == "cmbrl"

tensor = torch.tensor(X.to_numpy())
regressor = CMBRLRegressor(method="erm", params=SHORT, random_state=0)
assert regressor.fit(tensor, X["b"], site, patient).score(tensor, X["b"]) > 0.9
assert {"rmse", "r2"} <= set(regressor.validation_)

selector = MarkovBlanketSelector(
    0.01, task="auto", params=SHORT, device="cpu", random_state=0, verbose=False
)
assert selector.fit(X, ill, groups=patient).get_feature_names_out().tolist() == ["a"]
assert selector.blanket_.tolist() == selector.get_support(indices=True).tolist() == [0]
assert selector.transform(X).shape == (400, 1)
assert "p_value" in selector.tests_

raised = []
for params in ({"no.such.key": 1}, {"predictor.learning_rate": 1e20}):
    try:
        CMBRLClassifier("erm", params=params).fit(X, ill, site)
    except (ValueError, RuntimeError) as error:
        raised.append(type(error))
assert raised == [InputError, TrainingError]
print("done")
