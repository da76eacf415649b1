"""The programs in the user docs of release 0.3.0, on small data. Never edit it to fit.

Those that release 0.2.0 had too are in program_v2.py.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import cmbrl
from cmbrl import CMBRLClassifier, CMBRLRegressor, check_invariance

SHORT = {"latent.steps": 40, "blanket.max_steps": 100, "predictor.max_steps": 150}
MODULES = {
    "my_prior.py": '''
from torch import nn


class HeavyTailed(nn.Module):
    """Student's t with four degrees of freedom. Its centre and scale depend on (y, u)."""

    def __init__(self, latents, context):
        super().__init__()
        self.layer = nn.Linear(context, 2 * latents)

    def forward(self, z, context):
        centre, log_scale = self.layer(context).chunk(2, 1)
        return -2.5 * ((z - centre) / log_scale.exp()).square().div(4).log1p().sum(1)
''',
    "my_test.py": '''
import numpy as np
from scipy import stats


def partial_correlation(z, y, given):
    """Fisher's test, for a number or two classes."""
    known, pair = np.column_stack([np.ones(len(y)), given]), np.column_stack([z, y])
    left = pair - known @ np.linalg.lstsq(known, pair, rcond=None)[0]
    r = np.corrcoef(left.T)[0, 1]
    statistic = np.arctanh(r) * np.sqrt(len(y) - known.shape[1] - 2)
    return abs(r), 2 * stats.norm.sf(abs(statistic))
''',
}
rng = np.random.default_rng(0)


def patients(rows, agreement=0.9):
    """The scanner agrees that often with the diagnosis, and tints the measurements."""
    X = pd.DataFrame({"age": rng.normal(60, 10, rows), "sex": rng.choice(["F", "M"], rows)})
    ill = X["age"] + rng.normal(0, 6, rows) > 60
    scanner = np.where(ill == (rng.random(rows) < agreement), "new", "old")
    X["tint"] = 2 * (scanner == "new") + rng.normal(0, 0.5, rows)
    return X, pd.Series(np.where(ill, "yes", "no")), scanner


X, y, scanner = patients(1_200)
X_new, y_new, _ = patients(400, agreement=0.1)
site = np.arange(1_200) % 4


def readme():
    hospital = np.repeat(["a", "b", "c", "new"], 2_000)
    fever = rng.normal(size=8_000)
    ill = fever + rng.normal(size=8_000) > 0
    habit = np.repeat([3, 2, 1, -2], 2_000)
    X = pd.DataFrame({"fever": fever, "dose": habit * ill + rng.normal(size=8_000)})
    old, new = hospital != "new", hospital == "new"

    model = CMBRLClassifier(random_state=0).fit(X[old], ill[old], domains=hospital[old])
    assert model.shortcuts_[["name", "removed"]].to_numpy().tolist() == [["dose", True]]
    assert model.score(X[new], ill[new]) > 0.7


def latents_and_extending():
    for name, code in MODULES.items():
        Path(name).write_text(code)
    wide = rng.normal(size=(600, 3)) @ rng.normal(size=(3, 20)) + rng.normal(0, 0.1, (600, 20))
    label = wide[:, 0] + rng.normal(0, 0.5, 600) > 0
    own = {"latent.prior": "my_prior:HeavyTailed", "blanket.test": "my_test:partial_correlation"}
    params = SHORT | own | {"latent.encoder": "x"}
    model = CMBRLClassifier(learner="linear", params=params, random_state=0)
    model.fit(wide, label, site[:600])
    columns = {"name", "importance", "in_blanket", "p_value", "used", "removed", "stability"}
    assert columns <= set(model.latents_)
    Z = model.encode(wide)
    assert Z.columns.tolist() == model.latent_names_
    assert model.decode(Z.assign(z0=-Z["z0"])).shape == wide.shape
    model.fit(wide, label, site[:600], nuisance=Z["z1"])
    assert "nuisance" in model.shortcuts_["kind"].tolist()


def nuisances():
    model = CMBRLClassifier(learner="linear", params=SHORT, random_state=0)
    assert model.fit(X, y, nuisance=scanner).score(X_new, y_new) > 0.7
    assert model.shortcuts_["removed"].all()
    some = np.where(np.arange(1_200) < 300, scanner, None)
    assert model.fit(X, y, nuisance=some).score(X_new, y_new) > 0.7


def new_domain_and_uncertainty():
    few, patient, weight = X[["age", "sex"]], np.arange(1_200) // 2, rng.uniform(1, 2, 1_200)
    model = CMBRLClassifier("linear", random_state=0).fit(few, y, site, patient, weight)
    assert {"coefficient", "odds_ratio"} <= set(model.coefficients_)
    scores = model.evaluate(few, y, by=X["sex"], groups=patient, sample_weight=weight)
    auroc, low, high = scores.loc["all", ["auroc", "auroc_low", "auroc_high"]]
    assert 0.8 < low < auroc < high
    assert set(scores.index) == {"all", "F", "M"}
    assert model.predict_set(X_new, level=0.9).shape == (400, 2)
    assert model.adapt(X_new, y_new, sensitivity=0.9).explain(X_new).shape[0] == 400
    model.threshold_ = 0.1
    assert ((model.predict(X_new) == "yes") == (model.predict_proba(X_new)[:, 1] >= 0.1)).all()
    assert check_invariance(model.predict_proba(few), y, site, classes=model.classes_).p_value > 0

    model = CMBRLRegressor("linear", random_state=0).fit(X[["sex"]], X["age"], site)
    for own in (model, model.adapt(X_new, X_new["age"])):
        lower, upper = own.predict_interval(X_new, level=0.9).T
        assert X_new["age"].between(lower, upper).mean() > 0.7


def walk_through():
    def command(line):
        subprocess.run([sys.executable, "-m", "cmbrl", *line.split()], check=True)

    X.assign(hospital=site, disease=y, scanner=scanner).to_csv("heart.csv", index=False)
    month = np.resize(["2025-01", "2025-02"], 400)
    X_new.assign(disease=y_new, month=month, patient=range(400)).to_csv("new.csv", index=False)
    command(
        "run heart.csv --target disease --domain hospital --test-domain 3 --nuisance scanner "
        "--by sex --learner linear --no-references --set predictor.max_steps=50 --out heart"
    )
    metrics = json.loads(Path("heart/metrics.json").read_bytes())
    assert {"validation", "test", "baseline", "next_domain", "blanket", "latents"} <= set(metrics)
    assert {"nuisances", "subgroups", "invariance", "shortcuts", "data"} <= set(metrics)
    assert {"accuracy", "auroc", "coverage", "worst_group_accuracy"} <= set(metrics["test"])
    command("predict heart/model new.csv --id patient --level 0.9 --explain --out out.csv")
    wanted = {"patient", "prediction", "probability_yes", "in_set_yes", "contribution_age"}
    assert wanted <= set(pd.read_csv("out.csv"))
    command("evaluate heart/model new.csv --target disease --by month --out scores")
    assert Path("scores/evaluation.html").is_file()
    assert cmbrl.load("heart/model").audit(X_new).columns.tolist()[:2] == ["column", "problem"]


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    sys.path.insert(0, folder)
    for page in (
        readme,
        latents_and_extending,
        nuisances,
        new_domain_and_uncertainty,
        walk_through,
    ):
        page()
print("done")
