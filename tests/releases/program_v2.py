"""The Python programs in the user docs of release 0.2.0, on small data. Never edit it to fit."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn
from PIL import Image
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score
from sklearn.tree import DecisionTreeRegressor

import cmbrl
from cmbrl import CMBRLClassifier, CMBRLRegressor, MarkovBlanketSelector, check_invariance

SHORT = {"latent.steps": 40, "blanket.max_steps": 100, "predictor.max_steps": 150}
MODULES = {
    "my_learner.py": """
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression


class DomainBalanced(ClassifierMixin, BaseEstimator):
    def __init__(self, penalty=0.01):
        self.penalty = penalty

    def fit(self, X, y, domains):
        _, domain, sizes = np.unique(domains, return_inverse=True, return_counts=True)
        weights = 1 / (sizes[domain] * len(sizes))
        self.model_ = LogisticRegression(C=1 / self.penalty).fit(X, y, sample_weight=weights)
        return self

    def predict_proba(self, X):
        return self.model_.predict_proba(X)
""",
    "my_objective.py": """
from cmbrl import Objective


class RiskGap(Objective):
    default_weight = 0.5  # predictor.weight replaces it

    def forward(self, network, batch):
        risks = batch.risks(network(batch.x))  # a row for each fold, a column for each domain
        gap = risks.amax(1) - risks.amin(1)
        return risks.mean(1) + self.setting.weight * gap
""",
    "my_backbone.py": """
import torch
from torch import nn


class ColourMoments(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(2)

    def forward(self, images):
        return torch.cat([self.pool(images).flatten(1), images.std((2, 3))], 1)
""",
}
rng = np.random.default_rng(0)


def patients(rows, strengths):
    """`marker` is a shortcut, with one of those strengths in each hospital."""
    hospital = np.arange(rows) % len(strengths)
    X = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["age", "dose", "noise"])
    y = (X["age"] + X["dose"] + 0.6 * rng.normal(size=rows) > 0).astype(int)
    marker = np.array(strengths)[hospital] * (2 * y - 1) + rng.normal(size=rows)
    return X.assign(marker=marker), y, hospital


X, y, hospital = patients(1_500, [2.5, 1.0, 0.0])
X_held, y_held, hospital_held = patients(1_500, [2.5, 1.0, 0.0])
X_new, y_new, _ = patients(400, [-2.0])


def readme_and_new_domain():
    model = CMBRLClassifier(params=SHORT, random_state=0)
    assert (model.fit(X, y, domains=hospital).predict(X_new) == y_new).mean() > 0.75
    assert {"name", "kind", "p_value", "evidence", "removed", "cost"} <= set(model.shortcuts_)
    assert model.shortcuts_.query("removed")["name"].tolist() == ["marker"]
    assert "marker" not in model.get_feature_names_out()
    assert model.transform(X_new).shape == (400, len(model.get_feature_names_out()))
    assert model.explain(X_new).columns.tolist() == X.columns.tolist()
    assert model.adaptation_.empty
    assert model.threshold_ is None

    findings = model.audit(X_new.assign(age=1_000 * X_new["age"]))
    assert {"column", "problem", "severity", "rows", "evidence"} <= set(findings)
    assert "age" in findings.query("severity == 'high'")["column"].tolist()
    assert (model.adapt(X_new).predict(X_new) == y_new).mean() > model.score(X_new, y_new)

    adapted = model.adapt(X_new, y_new.where(np.arange(400) < 100), sensitivity=0.9)
    assert {"step", "taken", "gain", "reason"} <= set(adapted.adaptation_)
    assert 0 < adapted.threshold_ < 1
    assert adapted.validation_ == model.validation_
    adapted.save("adapted")
    assert (cmbrl.load("adapted").predict(X_new) == adapted.predict(X_new)).all()

    any_model = CMBRLClassifier("linear", random_state=0).fit(X, y)
    result = check_invariance(any_model.predict_proba(X_held), y_held, hospital_held)
    assert result.p_value < 0.001
    assert len(result.domains) == 3


def learners_and_reference():
    few = X[["age", "dose"]][:300], y[:300]
    model = CMBRLClassifier(learner="boosting", params=SHORT, random_state=0)
    model.set_params(learner__max_depth=4, learner__n_estimators=30, params__blanket__level=0.1)
    assert model.fit(*few, hospital[:300]).score(*few) > 0.75

    tree = CMBRLRegressor(learner=DecisionTreeRegressor(max_depth=4), params=SHORT, random_state=0)
    tree.fit(few[0], few[0]["age"], hospital[:300]).save("tree")
    loaded = cmbrl.load("tree", trust=["sklearn.tree._tree.Tree"])
    assert loaded.score(few[0], few[0]["age"]) > 0.9

    site = hospital[:300]
    with sklearn.config_context(enable_metadata_routing=True):
        model = CMBRLClassifier("linear").set_fit_request(domains=True, groups=False)
        routed = {"groups": site, "domains": site}
        assert cross_val_score(model, *few, cv=LeaveOneGroupOut(), params=routed).min() > 0.7


def selector():
    selector = MarkovBlanketSelector(level=0.05, params=SHORT, random_state=0).fit(X, y)
    assert {"age", "dose", "marker"} <= set(selector.get_feature_names_out())
    assert {"estimate", "p_value"} <= set(selector.tests_)


def extending():
    for name, code in MODULES.items():
        Path(name).write_text(code)
    for number in range(120):
        place = Path("photos", ["day", "dusk", "night"][number % 3], ["dark", "light"][number % 2])
        place.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 100, (8, 8, 3)) + 140 * (number % 2)
        Image.fromarray(pixels.astype("uint8")).save(place / f"{number}.png")

    from my_backbone import ColourMoments
    from my_learner import DomainBalanced

    paths = sorted(Path("photos").glob("*/*/*"))  # photos/domain/class/image
    labels, domains = [path.parts[2] for path in paths], [path.parts[1] for path in paths]
    short = {"params": SHORT | {"images.side": 16}, "random_state": 0}

    model = cmbrl.CMBRLClassifier(learner=DomainBalanced(), backbone=ColourMoments(), **short)
    model.fit(paths, labels, domains).save("model")
    loaded = cmbrl.load("model", trust=["my_backbone.ColourMoments", "my_learner.DomainBalanced"])
    assert loaded.score(paths, labels) > 0.9

    baseline = cmbrl.CMBRLClassifier(
        "my_objective:RiskGap", backbone="my_backbone:ColourMoments", **short
    )
    assert baseline.fit(paths, labels, domains).score(paths, labels) > 0.9


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    sys.path.insert(0, folder)
    for page in (readme_and_new_domain, learners_and_reference, selector, extending):
        page()
print("done")
