"""Store what the installed cmbrl writes, as the fixtures of one format version.

    python tests/releases/record.py tests/releases/v1

It uses only the public interface, so it runs under every release. The data is synthetic.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch
import timm
import torch
from PIL import Image

import cmbrl

WORK = Path("/tmp/study")
"""A sweep stores its data's absolute path, so that should say nothing about whoever runs this."""
SMALL = {
    "latent.steps": 150,
    "latent.hidden": 8,
    "latent.size": 4,
    "blanket.max_steps": 100,
    "predictor.max_steps": 150,
    "predictor.hidden": 8,
    "predictor.folds": 2,
    "inference.steps": 5,
    "device": "cpu",
}
IMAGES = {"pixels": "new.npz", "parted": "new.npz", "backbone": "new-photos"}
"""The models of images, each with its new inputs."""
TREE = "sklearn.tree._tree.Tree"
OPTIONS = [f"--set={key}={value}" for key, value in SMALL.items()]
LEVEL = "--level=0.8"
ROLES = ["--target=ill", "--domain=site", "--drop=cost", "--categorical=ward", "--categorical=rate"]


def patients(rows):
    """`marker` is a shortcut. The other columns have the spellings that a reader must keep."""
    rng = np.random.default_rng(0)
    site, age = np.arange(rows) % 3, rng.integers(30, 80, rows)
    pain, ward = rng.choice(["none", "mild", "severe"], rows), rng.choice(["007", "042"], rows)
    rate, day = rng.choice(["5%", "10%"], rows), rng.integers(0, 300, rows)
    risk = (age - 55) / 12 + (pain == "severe") + (ward == "042") - (rate == "5%") + day / 150 - 1.3
    ill = risk + 0.6 * rng.normal(size=rows) > 0
    marker = np.array([2.5, 1.0, 0.0])[site] * (2 * ill - 1) + rng.normal(size=rows)
    visit = pd.Timestamp("2021-01-01") + pd.to_timedelta(day, "D")
    columns = {
        "site": np.array(["north", "south", "east"])[site],
        "age": age,
        "pain": pain,
        "ward": ward,
        "rate": rate,
        "visit": visit.strftime("%d/%m/%Y"),
        "marker": marker.round(2),
        "cost": (100 + 10 * risk).round(1),
        "ill": np.where(ill, "yes", "no"),
    }
    return pd.DataFrame(columns)


def write_data():
    rng = np.random.default_rng(0)
    patients(900).to_csv("patients.csv", index=False)
    patients(900)[:20].to_csv("new.csv", index=False)
    y = np.arange(120) % 2
    pixels = (rng.integers(0, 120, (120, 2, 9, 9)) + 100 * y[:, None, None, None]).astype("uint8")
    np.savez("pixels.npz", x=pixels, y=y, domain=np.arange(120) % 3)
    np.savez_compressed("new.npz", x=pixels[:6])
    for number in range(40):
        folder = Path("photos", ["day", "night"][number // 20], ["dark", "light"][number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[number, 0]).save(folder / f"{number}.png")
    Path("new-photos").mkdir()
    for number in range(4):
        Image.fromarray(pixels[number, 0]).save(f"new-photos/{number}.png")
    torch.manual_seed(0)
    layers = {"layers": [1, 1, 1, 1], "channels": [4, 4, 4, 8], "stem_width": 4}
    network = timm.create_model("test_resnet", num_classes=0, **layers)
    Path("tiny").mkdir()
    safetensors.torch.save_file(network.state_dict(), "tiny/model.safetensors")
    config = {"architecture": "test_resnet", "model_args": layers}
    Path("tiny/config.json").write_text(json.dumps(config))


def call(*command, cwd=None):
    subprocess.run(command, cwd=cwd, check=True)


def write_adapted_model(x, table):
    """It has relearnt the shortcut, does without a column, is recalibrated, and has a threshold."""
    x, params = x.assign(marker=table["marker"]), SMALL | {"data.keep": ["marker", "age"]}
    model = cmbrl.CMBRLClassifier(learner="linear", params=params, random_state=0)
    model.fit(x, table["ill"], table["site"])
    new = x.assign(marker=-x["marker"], age=12 * x["age"])
    model.adapt(new, table["ill"], sensitivity=0.9).save("models/adapted")


def write_models():
    table = pd.read_csv("patients.csv", dtype={"ward": str})
    x, arrays = table[["age", "pain", "ward", "rate", "visit"]], np.load("pixels.npz")
    photos = sorted(Path("photos").rglob("*.png"))
    images = {"images.backbone": "tiny", "images.side": 16}

    def fit(name, kind, method, params, *data):
        kind(method, params=SMALL | params, random_state=0).fit(*data).save(f"models/{name}")

    classifier, regressor = cmbrl.CMBRLClassifier, cmbrl.CMBRLRegressor
    fit("numbers", regressor, "cmbrl", {}, x, table["cost"], table["site"])
    fit("paper", classifier, "cmbrl-paper", {}, x, table["ill"], table["site"])
    fit("pixels", classifier, "cmbrl", {}, *(arrays[name] for name in ("x", "y", "domain")))
    labels, domains = ([path.parts[part] for path in photos] for part in (2, 1))
    fit("backbone", classifier, "erm", images, photos, labels, domains)
    if cmbrl.__version__ != "0.1.0":
        trees = {"predictor.options.n_estimators": 10, "predictor.options.max_depth": 3}
        words = {"data.text": ["pain"], "data.text_backbone": "none"}
        outside = "sklearn.tree:DecisionTreeRegressor"
        fit("boosting", classifier, "boosting", trees, x, table["ill"], table["site"])
        fit("words", classifier, "linear", words, x, table["ill"], table["site"])
        write_adapted_model(x, table)
        fit("outside", regressor, outside, {"predictor.options.max_depth": 3}, x, table["cost"])
    if cmbrl.__version__ not in ("0.1.0", "0.2.0"):
        unmixed = {"latent.encoder": "x", "latent.size": 2, "data.nuisance": ["marker"]}
        marked = x.assign(marker=table["marker"])
        fit("unmixed", classifier, "cmbrl", unmixed, marked, table["ill"], table["site"])
        fit("parted", classifier, "cmbrl-paper", {}, *(arrays[n] for n in ("x", "y", "domain")))
    if cmbrl.__version__ not in ("0.1.0", "0.2.0", "0.3.0"):
        deleted = words | {"data.nuisance": ["words:mild"], "data.positive": "no"}
        fit("deleted", classifier, "cmbrl", deleted, x, table["ill"], table["site"])


def write_python_predictions():
    """For the tables' models that were trained in Python. Version 1's command misread their 5%."""
    new = pd.read_csv("new.csv", dtype={"ward": str})
    for folder in (folder for folder in Path("models").iterdir() if folder.name not in IMAGES):
        trust = {"trust": [TREE]} if any(folder.glob("*.skops")) else {}
        model = cmbrl.load(folder, **trust)
        table = pd.DataFrame({"prediction": model.predict(new)})
        if hasattr(model, "classes_"):
            table[[f"probability_{label}" for label in model.classes_]] = model.predict_proba(new)
        table.to_csv(f"predictions/{folder.name}.csv", index=False)


def write_new_domain():
    """The output folders of `cmbrl audit` and `cmbrl adapt`. The audit has a wrong unit to find."""
    table = pd.read_csv("patients.csv", dtype={"ward": str})[:120]
    table.to_csv("labelled.csv", index=False)
    table.assign(age=12 * table["age"]).to_csv("months.csv", index=False)
    call("cmbrl", "audit", "models/boosting", "months.csv", "--out=audit")
    labels = ["--target=ill", "--sensitivity=0.9"]
    call("cmbrl", "adapt", "models/boosting", "labelled.csv", *labels, "--out=adapt")
    call("cmbrl", "predict", "adapt/model", "new.csv", "--out=predictions/adapt.csv")


def copy_mlflow_model():
    """Without its copy of cmbrl, so that it runs under the installed one, and without our path."""
    shutil.copytree(next(Path(".cmbrl").rglob("MLmodel")).parent, "mlflow-model")
    text = Path("mlflow-model/MLmodel").read_text().replace("code: code", "code: null")
    text = re.sub(r"(?<=model_code_path: ).*(?=/flows/)", str(WORK), text)
    Path("mlflow-model/MLmodel").write_text(text)


def main(out):
    WORK.mkdir()
    os.chdir(WORK)
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    os.environ["CMBRL_CACHE"] = str(WORK / "cache")
    write_data()
    write_models()
    call("cmbrl", "run", "patients.csv", *ROLES, *OPTIONS, "--out=run")
    copy_mlflow_model()
    call("cmbrl", "predict", "run", "new.csv", "--out=predictions/run.csv")
    for name in IMAGES.keys() & os.listdir("models"):
        call("cmbrl", "predict", f"models/{name}", IMAGES[name], f"--out=predictions/{name}.csv")
    write_python_predictions()
    if cmbrl.__version__ != "0.1.0":
        write_new_domain()
    if cmbrl.__version__ not in ("0.1.0", "0.2.0"):
        for name in ("numbers", "unmixed"):
            call("cmbrl", "predict", f"models/{name}", "new.csv", LEVEL, f"--out=levels/{name}.csv")
    cells = ["--methods=erm", "--seeds=1", "--test-domain=east", "--grid=predictor.hidden=4,8"]
    call("cmbrl", "sweep", "patients.csv", *ROLES, *OPTIONS, *cells, "--out=sweep")
    call("cmbrl", "init", "project", "patients.csv", *ROLES, *OPTIONS, "--test-domain=east")
    call("dvc", "repro", cwd="project")
    call("cmbrl", "init", "defaults")
    shutil.copy("defaults/params.yaml", ".")

    unneeded = [".git", ".cmbrl", "cache", "tmp", "defaults", "photos", "tiny", "pixels.npz"]
    ignore = shutil.ignore_patterns(*unneeded, "work", "__pycache__", ".gitignore", ".lock", "code")
    shutil.copytree(WORK, out, ignore=ignore)
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
