"""Every benchmark runs on a few drawn rows, and the docs' tables can be made from what it wrote."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from benchmarks.__main__ import main
from benchmarks.harness import RESULTS
from benchmarks.interfaces import CALLS
from benchmarks.pages.tables import Results
from benchmarks.pages.writing import PLOTS, SOURCES, TEXTS
from benchmarks.running import MODULES
from benchmarks.speed import WORK
from cmbrl.datasets.photographs import PACS_DOMAINS
from cmbrl.steps import train_predictor
from tests.concepts.cases import biographies
from tests.support import hospital_table, write_images

SHORT = {
    "device": "cpu",
    "latent.steps": 10,
    "latent.hidden": 8,
    "blanket.max_steps": 10,
    "predictor.max_steps": 10,
    "predictor.hidden": 8,
    "predictor.folds": 2,
    "inference.steps": 2,
}
BACKBONE = {"images.backbone": "{backbone}", "images.side": 16}
FINE_TUNED = BACKBONE | {"images.finetune_steps": 2, "images.finetune_batch_size": 2}
ONE_SPLIT = {"table": ["hospitals"], "test_domain": ["east"]}
PLANTED = {"task": ["numbers"], "table": ["synthetic"], "form": ["column"]}
PACS = {"test_domain": ["sketch"], "method": ["erm"], "tuning": ["default"]}
CASES = {
    "table1": ({"method": ["cmbrl", "erm", "erm with the correction, on raw pixels"]}, {}),
    "irm": ({}, {}),
    "figure3": (
        {"data": ["weak", "cmnist"], "method": ["nonfactorized", "pca", "cmbrl"]},
        {"data.rows": 400, "latent.steps": 100},
    ),
    "table2": (
        {"setting": ["Smiling/Male"], "agreement": ["0.95/0.65"], "method": ["erm", "oracle"]},
        BACKBONE,
    ),
    "celeba": (
        {"setting": ["Mustache/Black_Hair"], "method": ["erm", "cmbrl with 200 labels"]},
        BACKBONE,
    ),
    "table3": (PACS | {"backbone": ["facebook/dinov2-small"]}, BACKBONE),
    "table3-small": (PACS | {"backbone": ["fine-tuned"]}, FINE_TUNED),
    "table3-finetuned": (PACS | {"backbone": ["timm/resnet50.a1_in1k, with SWAD"]}, FINE_TUNED),
    "ablation": ({"variant": ["no blanket"]}, {"latent.size": 4}),
    "real": (ONE_SPLIT, {}),
    "real-peers": (ONE_SPLIT, {}),
    "real-seeds": ({"table": ["hospitals"]}, {}),
    "last-period": ({"table": ["hospitals"]}, {}),
    "shortcuts": (PLANTED, {}),
    "no-shortcut": ({}, {}),
    "small-images": ({"transformation": ["none"]}, {}),
    "digits": ({"method": ["erm"]}, {"data.rows": 400}),
    "text": (
        {"data": ["youtube_spam"], "test_domain": ["east"], "method": ["words alone", "tf-idf"]},
        {},
    ),
    "intervals": ({}, {}),
    "adapt-real": (ONE_SPLIT, {}),
    "adapt-peers": (ONE_SPLIT, {}),
    "adapt-planted": (PLANTED, {}),
    "adapt-digits": ({"colour": ["useless"], "rows": [500]}, {}),
    "adapt-celeba": ({"setting": ["Smiling/Male"]}, BACKBONE),
    "latents": ({"data": ["200 columns"]}, {}),
    "latents-factors": ({}, BACKBONE | {"latent.encoder": "x", "latent.steps": 150}),
    "latents-read": ({"case": ["sketch", "Smiling"], "variant": ["default"]}, BACKBONE),
    "nuisance-faces": (
        {"data": ["Blond_Hair/Male"], "backbone": ["ResNet-18"], "labels": [0, 50]},
        BACKBONE | {"latent.encoder": "x"},
    ),
    "nuisance-reviews": ({"labels": [0, 200]}, {"data.text_backbone": "none"}),
    "nuisance-planted": ({"leak": ["into the causes"], "task": ["numbers"], "labels": [200]}, {}),
    "natural-photographs": (
        {"data": ["Smiling/Male", "shapes"], "method": ["logistic", "nothing named"]},
        BACKBONE,
    ),
    "natural-texts": (
        {"data": ["stormfront_hatecheck"], "method": ["tf-idf", "nothing named", "by words"]},
        {"data.text_backbone": "none"},
    ),
    "examine": ({"data": ["stormfront_hatecheck"], "model": ["logistic"]}, {}),
    "false-alarms": ({}, {}),
    "interfaces": ({"work": [*CALLS, "cmbrl predict"]}, {}),
    "recovery": ({"case": ["xor", "ecoli70-0"], "selector": ["cmbrl"]}, {}),
    "null": ({"selector": ["cmbrl"]}, {}),
    "scaling": ({"selector": ["cmbrl"], "rows": [500]}, {}),
}
"""Each benchmark's rows that between them take all of its paths, and its further parameters."""
UNTRIED = ("fit", "large", "boosting", "rows")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write_celeba(folder, rng, count=400):
    (folder / "img_align_celeba").mkdir(parents=True)
    names, signs = [f"{number:06}.jpg" for number in range(count)], rng.choice([-1, 1], (count, 2))
    lines = [f"{name} {a} {b} {b} {b} {a}" for name, (a, b) in zip(names, signs, strict=True)]
    (folder / "list_attr_celeba.txt").write_text(
        "\n".join([str(count), "Male Smiling Blond_Hair Mustache Black_Hair", *lines])
    )
    (folder / "identity_CelebA.txt").write_text("".join(f"{n} {n[:6]}\n" for n in names))
    for name, pair in zip(names, signs, strict=True):
        pixels = rng.integers(50, 200, (8, 8, 3)) + 50 * np.append(pair, 0)
        Image.fromarray(pixels.astype("uint8")).save(folder / "img_align_celeba" / name)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A folder laid out as docs/datasets.md says."""
    folder, table = tmp_path_factory.mktemp("data"), hospital_table(300, seed=100)
    for name in ("real", "text", "tables", "networks", "shortcuts"):
        (folder / name).mkdir()
    table.replace("east", "budapest").to_csv(folder / "tables/heart.csv", index=False)
    table = table.rename(columns={"hospital": "domain", "disease": "y"}).drop(columns="visit")
    table.to_csv(folder / "real/hospitals.csv.gz", index=False)
    texts = table[["domain", "y"]].assign(text=table["pain"] + " pain, " + table["y"] + " fever")
    for name in ("youtube_spam", "amazon_reviews"):
        texts.to_csv(folder / f"text/{name}.csv.gz", index=False)
    texts = biographies(400).assign(split=np.resize(["train", "test"], 400))
    texts = texts.assign(y=1 * (texts["job"] == "nurse"), attribute=1 * (texts["sex"] == "F"))
    texts["text"] = texts["text"].str.replace("She", "Women")
    texts.to_csv(folder / "shortcuts/stormfront_hatecheck.csv.gz", index=False)
    cpd = {"coefficients": {"(Intercept)": [0], "a": [1], "b": [1]}, "variance": [1]}
    chain = {"nodes": list("abc"), "arcs": ["ab", "bc"], "cpds": dict.fromkeys("abc", cpd)}
    for name in ("ecoli70", "magic-niab"):
        (folder / f"networks/{name}.json").write_text(json.dumps(chain))
    write_images(folder / "PACS", domains=PACS_DOMAINS)
    write_celeba(folder / "celeba", np.random.default_rng(100))
    return folder


def measured(name, only, values, data, folder):
    """Run a benchmark in place of its published rows, and make its blocks. Return its rows."""
    results = Results(shutil.copytree(RESULTS, folder / "results"))
    (results.folder / f"{name}.csv").unlink(missing_ok=True)
    options = [f"--only={column}={value}" for column in only for value in only[column]]
    options += [f"--set={key}={value}" for key, value in (SHORT | values).items()]
    places = [f"--data={data}", f"--results={results.folder}"]
    assert main([name, "--toy", "--seeds=1", "--first-seed=100", *places, *options]) == 0

    rows = results(name)
    assert all(set(rows[column]) == set(only[column]) for column in only)
    assert f"`python -m benchmarks {name} --toy --first-seed 100 --set " in results.source(name)
    blocks = [TEXTS[block](results) for block in TEXTS if name in SOURCES.get(block, [block])]
    assert blocks
    assert not any(" nan " in text for text in blocks)
    assert name not in PLOTS or PLOTS[name](results).startswith(b"\x89PNG")
    return rows


@pytest.mark.parametrize("name", [name for name in MODULES if name != "speed"])
def test_a_benchmark_runs(name, data, backbone_file, tmp_path, monkeypatch):
    refits, train = set(), train_predictor.run

    def watched(job):
        refits.add(job.params.predictor.refit)
        return train(job)

    monkeypatch.setattr(train_predictor, "run", watched)
    only, values = CASES[name]
    values = {key: str(value).format(backbone=backbone_file) for key, value in values.items()}
    rows = measured(name, only, values, data, tmp_path)
    assert "diverged" not in rows
    assert refits <= {not MODULES[name].startswith("paper.")}, "DomainBed's protocol is the paper's"


@pytest.mark.slow
@pytest.mark.parametrize("work", [work for work in WORK if work not in UNTRIED])
def test_the_speed_benchmark_runs(work, data, tmp_path):
    """The other rows do as `fit-shortcut`, `run` and `examine` do, with other data or calls."""
    rows = measured("speed", {"work": [work]}, {}, data, tmp_path)
    assert (rows[["seconds", "cpu_seconds", "gigabytes"]] > 0).all(axis=None)
