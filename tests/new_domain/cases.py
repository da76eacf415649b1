"""Tables with a known truth, and quick models of them."""

from functools import cache

import numpy as np
import pandas as pd

from cmbrl import CMBRLClassifier, CMBRLRegressor

PARAMS = {"blanket.test": "none", "predictor.options.penalty": 1e-4}
CLINIC = PARAMS | {"data.positive": "well"}
STRENGTHS = np.array([1.6, 1.1, 0.6])


def patients(rows, seed, level=0.0, older=0.0):
    """`noise` has no effect. Returns the columns, and whether each patient is ill."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(
        {
            "age": rng.normal(55 + older, 9, rows).round(),
            "chol": rng.normal(240, 45, rows).round(),
            "sex": rng.choice(["male", "female"], rows),
            "noise": rng.normal(100, 10, rows).round(1),
        }
    )
    risk = (x["age"] - 55) / 9 + (x["chol"] - 240) / 30 + 1.5 * (x["sex"] == "male") - 0.75
    return x, np.where(risk + level + rng.logistic(size=rows) > 0, "ill", "well")


@cache
def clinic_model():
    """Trained on three sites, whose patients differ in age."""
    sites = [patients(1_000, seed, older=older) for seed, older in enumerate((-4, 0, 4))]
    x, y = pd.concat([x for x, _ in sites]), np.concatenate([y for _, y in sites])
    model = CMBRLClassifier(learner="linear", params=CLINIC, random_state=0)
    return model.fit(x, y, np.repeat([0, 1, 2], 1_000))


def flats(rows, seed, size=1.0):
    """Returns the columns and the price, whose noise has a variance of 25."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"area": size * rng.uniform(40, 120, rows), "view": rng.normal(size=rows)})
    return x, (3 * x["area"] + 10 * x["view"] + 5 * rng.normal(size=rows)).to_numpy()


def with_shortcut(strength, classes, seed):
    """Two causes, and a column that follows the label with each row's strength."""
    rng, rows = np.random.default_rng(seed), len(strength)
    x = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"])
    y = (x["a"] + x["b"] + 1.2 * rng.normal(size=rows)).to_numpy() / 1.85
    if classes:
        y = pd.qcut(y, classes, labels=False)
    return x.assign(s=strength * (y - y.mean()) / y.std() + rng.normal(size=rows)), y


@cache
def shortcut_model(classes, keep=()):
    site, kind = np.arange(9_000) % 3, CMBRLClassifier if classes else CMBRLRegressor
    model = kind(learner="linear", params=PARAMS | {"data.keep": keep}, random_state=0)
    return model.fit(*with_shortcut(STRENGTHS[site], classes, 0), site)


def error(model, x, y):
    """The Brier score summed over the classes, or the squared error."""
    if not hasattr(model, "classes_"):
        return np.mean((model.predict(x) - y) ** 2)
    return np.square(model.predict_proba(x) - (y[:, None] == model.classes_)).sum(1).mean()


def taken(model):
    return model.adaptation_.query("taken")["step"].tolist()


def visits(people, each, seed, level=0.0):
    """Each person has an effect that no column explains. Returns the columns, y and the person."""
    rng = np.random.default_rng(seed)
    who, own = np.repeat(np.arange(people), each), rng.normal(size=(people, 4))
    x = pd.DataFrame(own[who] + 0.1 * rng.normal(size=(len(who), 4)), columns=list("abcd"))
    y = (0.6 * own.sum(1) + rng.normal(size=people))[who] + 0.3 * rng.normal(size=len(who))
    return x, y + level, who


@cache
def visits_model(classes=None):
    x, y, who = visits(900, 6, 0)
    model = (CMBRLClassifier if classes else CMBRLRegressor)(learner="linear", params=PARAMS)
    return model.set_params(random_state=0).fit(x, y > 0 if classes else y, who % 3, who)


def case_control(rows, seed, level=-3.6):
    """All the cases of a population where 5% are ill, and as many controls, with their weights."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(10 * rows, 2)), columns=["a", "b"])
    y = x["a"] + 0.7 * x["b"] + level + rng.logistic(size=len(x)) > 0
    kept = y | (rng.random(len(x)) < 1 / 19)
    return x[kept].reset_index(drop=True), y[kept].to_numpy(int), np.where(y[kept], 1.0, 19.0)
