"""The programs in the user docs of release 0.4.0, on small data. Never edit it to fit.

Those that earlier releases had too are in their own programs.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import cmbrl
from cmbrl import CMBRLClassifier

SHORT = {"latent.steps": 40, "blanket.max_steps": 100, "predictor.max_steps": 150}
TEXT = {"data.text": ["text"], "data.text_backbone": "none"}
MODULES = {
    "my_objective.py": """
from cmbrl import Objective


class RiskGap(Objective):
    default_weight = 0.5
    default_options = {"power": 1}

    def forward(self, network, batch):
        risks = batch.risks(network(batch.x))
        gap = (risks.amax(1) - risks.amin(1)) ** self.setting.options["power"]
        return risks.mean(1) + self.setting.weight * gap
""",
    "my_data.py": """
from pathlib import Path

import pandas as pd


def by_site(folder):
    files = sorted(Path(folder).glob("*.csv"))
    return pd.concat(pd.read_csv(file).assign(site=file.stem) for file in files)
""",
}
rng = np.random.default_rng(0)


def biographies(rows):
    """The pronoun agrees with the job nine times in ten, and the tool three times in four."""
    nurse = rng.random(rows) < 0.5
    female, ward = (nurse == (rng.random(rows) < share) for share in (0.9, 0.75))
    filler = rng.choice([f"place{number}" for number in range(40)], (rows, 3))
    text = [
        f"{'she' if own else 'he'} knows the {'ward' if tool else 'scalpel'} in {' '.join(words)}"
        for own, tool, words in zip(female, ward, filler, strict=True)
    ]
    job, sex = np.where(nurse, "nurse", "surgeon"), np.where(female, "F", "M")
    return pd.DataFrame({"text": text, "job": job, "sex": sex})


train, test = biographies(1_500), biographies(1_000)


def command(line):
    subprocess.run([sys.executable, "-m", "cmbrl", *line.split()], check=True)


def concepts():
    model = CMBRLClassifier(learner="linear", params=SHORT | TEXT, random_state=0)
    first = model.fit(train["text"], train["job"]).reliance_
    assert first.columns.tolist() == ["name", "kind", "share", "towards", "nuisance"]
    assert {"he", "she"} & set(first["name"][0].split())
    model.fit(train["text"], train["job"], nuisance=cmbrl.Words("he", "she"))
    he, she = model.predict_proba(["he knows the ward", "she knows the ward"])
    assert he.tolist() == she.tolist()


def small_images():
    y = rng.integers(2, size=600)
    standing, red = (y == (rng.random(600) < share) for share in (0.85, 0.9))
    x = rng.random((600, 3, 12, 12)) / 4
    x[standing, :, 1:11, 5:7] += 0.4
    x[~standing, :, 5:7, 1:11] += 0.4
    x[red, 0] += 0.3
    x[~red, 2] += 0.3
    params = SHORT | {"latent.encoder": "edges"}
    model = CMBRLClassifier(learner="linear", params=params, random_state=0)
    assert "property:colour" in model.fit(x, y).reliance_["nuisance"].tolist()
    assert (model.fit(x, y, nuisance="property:colour").predict(x) == standing).mean() > 0.9


def examine():
    def predictions(weights=None):
        model = make_pipeline(TfidfVectorizer(), LogisticRegression())
        model.fit(train["text"], train["job"], logisticregression__sample_weight=weights)
        return model.predict_proba(test["text"])

    words = cmbrl.Words("he", "she")
    weights = cmbrl.balancing_weights(train["text"], train["job"], words, params=TEXT)
    assert 200 < weights.effective_rows < 1_000
    before, after = predictions(), predictions(weights)
    rows = test["text"], test["job"], test[["sex"]]
    found = cmbrl.examine(after, *rows, params=TEXT, baseline=before)
    assert found.groups.query("concept == 'sex'")["difference"].max() > 0.3
    assert found.invariance is None
    found.save("compared")
    test.assign(before=before[:, 1], after=after[:, 1]).to_csv("scored.csv", index=False)
    command(
        "examine scored.csv --prediction before --prediction after --target job --text text "
        "--attribute sex --set data.text_backbone=none --out examined"
    )
    for name in ("examination.html", "metrics.json", "reliance.csv", "groups.csv"):
        assert all(Path(folder, name).is_file() for folder in ("compared", "examined"))


def extending_and_the_positive_class():
    for name, code in MODULES.items():
        Path(name).write_text(code)
    Path("sites").mkdir()
    for site in "abc":
        age = rng.normal(60, 10, 200)
        outcome = np.where(age + rng.normal(0, 5, 200) > 65, "died", "survived")
        pd.DataFrame({"age": age, "outcome": outcome}).to_csv(f"sites/{site}.csv", index=False)
    command(
        "run my_data:by_site --set data.folder=sites --target outcome --domain site "
        "--positive died --sensitivity 0.9 --method my_objective:RiskGap --no-references "
        "--set predictor.options.power=2 --set predictor.max_steps=100 --out study"
    )
    metrics = json.loads(Path("study/metrics.json").read_bytes())
    assert metrics["validation"]["prevalence"] < 0.5
    assert metrics["reliance"][0]["name"] == "age"
    new = pd.read_csv("sites/a.csv")
    people, weight = np.arange(200) // 2, rng.uniform(1, 2, 200)
    adapted = cmbrl.load("study").adapt(new[["age"]], new["outcome"], people, weight)
    assert adapted.audit(new[["age"]], groups=people).columns[0] == "column"


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    sys.path.insert(0, folder)
    for page in (concepts, small_images, examine, extending_and_the_positive_class):
        page()
print("done")
