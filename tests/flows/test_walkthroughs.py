"""Type every command and example of the README and the walk-throughs, in their order."""

import json
import os
import re
import signal
import sys

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from PIL import Image, ImageDraw

from cmbrl.flows.environment import local_mlflow_uri
from cmbrl.flows.servers import answers, free_port
from tests.concepts.cases import as_files, biographies, tinted
from tests.flows.test_report import opened
from tests.support import PROJECT, call, wait_until, write_images

pytestmark = pytest.mark.slow
INSTALLING = ("pip install uv", "uv pip install", "uv run pytest")
"""CI installs the project and runs the README's tests. test_dvc.py runs `dvc repro` in a clone."""


def write_files(folder):
    rng, count = np.random.default_rng(0), 800
    table = pd.DataFrame(
        {
            "hospital": np.resize(["budapest", "cleveland", "long-beach", "switzerland"], count),
            "age": rng.integers(30, 78, count),
            "sex": rng.integers(2, size=count),
            "cp": rng.integers(1, 5, count),
            "chol": np.where(rng.random(count) < 0.1, "?", rng.integers(150, 350, count)),
            "thalach": rng.integers(80, 190, count),
        }
    )
    risk = table["cp"] - 2.5 + (135 - table["thalach"]) / 25 + rng.normal(size=count)
    table["disease"] = np.where(risk > 0, "yes", "no")
    table[:400].to_csv(folder / "heart.csv", index=False)
    new = table[400:].assign(hospital="new", patient=range(400))
    new["month"] = np.resize(["2025-01", "2025-02", "2025-03"], len(new))
    new[:200].assign(disease=new["disease"][:100]).to_csv(folder / "new.csv", index=False)
    new[200:].to_csv(folder / "later.csv", index=False)
    words = np.where(risk > 0, "a fine thing, ", "a poor thing, ") + table["age"].astype(str)
    reviews = {"shop": table["hospital"], "review": words, "stars": np.where(risk > 0, 5, 1)}
    pd.DataFrame(reviews)[:200].to_csv(folder / "reviews.csv", index=False)
    write_images(folder / "photos", domains=("photo", "cartoon", "sketch"))
    write_images(folder / "new-photos", each=1)


def typed(page):
    """Yield each shell command and each Python example, with its language."""
    text = (PROJECT / page).read_text("utf-8").replace("\\\n", "")
    for language, block in re.findall(r"(?s)```(\w+)\n(.*?)```", text):
        parts = block.splitlines() if language == "sh" else [block]
        yield from ((language, part) for part in parts if not part.startswith(INSTALLING))


def test_the_readme(tmp_path):
    write_files(tmp_path)
    (_, example), (_, command) = typed("README.md")
    plain = "CMBRLClassifier('boosting').fit(X[old], ill[old])"
    code = f"{example}\nprint({plain}.score(X[new], ill[new]))"
    output = call(sys.executable, "-W", "ignore", "-c", code, cwd=tmp_path)
    assert re.findall(r"0 +(\w+) +(True)", output) == [("dose", "True")]
    own, boosting = map(float, output.split()[-2:])
    assert (own, boosting < 0.5) == (pytest.approx(0.75, abs=0.03), True)
    call("bash", "-ec", command.removeprefix("uv run "), cwd=tmp_path)
    assert (tmp_path / "heart/report.html").exists()


def test_the_walk_throughs(tmp_path, start, monkeypatch):
    write_files(tmp_path)
    for name in ("CMBRL_HOME", "PREFECT_HOME"):
        monkeypatch.delenv(name)
    port, outputs, serving = str(free_port()), "", {}
    for language, text in typed("docs/walkthroughs.md"):
        runs = re.findall(r"runs:/(\w+)/model", outputs)
        text = text.replace("5001", port).replace("/RUN/", f"/{''.join(runs[:1])}/")
        if language == "python":
            call(sys.executable, "-c", text, cwd=tmp_path)
        elif text.startswith("export "):
            serving |= [text.removeprefix("export ").split("=")]
        elif text == "cmbrl ui":
            ui = start(*text.split(), cwd=tmp_path)
            wait_until((tmp_path / ".cmbrl/ui.json").exists)
            ui.send_signal(signal.SIGINT)
            assert ui.wait(60) == 0
        elif text.startswith("mlflow models serve"):
            start(*text.split(), cwd=tmp_path, env=os.environ | serving)
            wait_until(lambda: answers(f"http://127.0.0.1:{port}"))
        else:
            outputs += call("bash", "-ec", text, cwd=tmp_path, no_proxy="127.0.0.1")
    assert '"probability_yes"' in outputs
    assert "By mean accuracy, " in outputs
    made = ("audit/audit.html", "checked/evaluation.html", "study/outputs/report.html")
    assert all((tmp_path / name).exists() for name in made)
    assert len(pd.read_csv(tmp_path / "predictions.csv")) == 6


def write_faces(folder, count=1_000):
    """In CelebA's layout. A "face" spells out its sex, and its mouth is right in 3 of 4."""
    rng, names = np.random.default_rng(0), [f"{number:06}.jpg" for number in range(count)]
    signs = pd.DataFrame(rng.choice([-1, 1], (count, 2)), names, ["Male", "Smiling"])
    (folder / "img_align_celeba").mkdir(parents=True)
    (folder / "list_attr_celeba.txt").write_text(
        f"{count}\n{signs.to_csv(sep=' ', index_label=False)}"
    )
    (folder / "identity_CelebA.txt").write_text("".join(f"{n} {n[:6]}\n" for n in names))
    for name, male, smiling in signs.itertuples():
        image = Image.new("RGB", (160, 160), tuple(rng.integers(200, 256, 3)))
        draw, (left, top) = ImageDraw.Draw(image), rng.integers(5, 30, 2)
        draw.text((left, top), "a man" if male > 0 else "a woman", "black", font_size=30)
        box = 60 + left, 80 + top, 90 + left, 100 + top
        draw.arc(box, *((0, 180) if rng.random() < 0.5 + smiling / 4 else (180, 360)), "black", 3)
        image.save(folder / "img_align_celeba" / name)


def tags_in_mlflow(*names):
    client = MlflowClient(local_mlflow_uri())
    runs = client.search_runs([own.experiment_id for own in client.search_experiments()])
    return [run.data.tags for run in runs if run.info.run_name.endswith(names)]


def test_the_walk_throughs_of_concepts(tmp_path, page):
    write_faces(tmp_path / "celeba")
    bios = biographies(600)
    comments = bios["text"].str.replace("She", "gay").str.replace("^He ", "", regex=True)
    table = pd.DataFrame({"comment": comments, "is_toxic": bios["job"] == "nurse"})
    table.to_csv(tmp_path / "comments.csv", index=False)
    for language, text in typed("docs/concepts.md"):
        if language == "sh" and text != "cmbrl ui":
            call("bash", "-ec", text.replace("rows=2000", "rows=160"), cwd=tmp_path)

    def metrics(run):
        opened(page, tmp_path / run / "report.html")
        return json.loads((tmp_path / run / "metrics.json").read_bytes())

    before, first = metrics("faces"), page.locator(".concept").first
    name = first.locator("b").inner_text()
    assert before["reliance"][0]["kind"] == "phrase"
    assert f"relies most on {name!r}" in page.inner_text("#verdict")
    assert first.locator("code").inner_text() == f"--nuisance 'concept:{name}'"
    assert first.locator("img").count() == 8
    assert metrics("faces-cured")["test"]["accuracy"] > before["test"]["accuracy"]
    assert page.locator(".nuisance .strip img").count() == 8

    assert metrics("comments")["reliance"][0]["name"] == "gay"
    assert page.locator(".concept").first.locator("blockquote", has_text="gay").count() == 3
    assert metrics("comments-cured")["reliance"][0]["name"] in ("ward", "scalpel")
    assert "contribution_comment: ward" in pd.read_csv(tmp_path / "explained.csv")
    logged = [tags["relies_on"] for tags in tags_in_mlflow("on comments.csv, seed 0")]
    assert sorted(tag.startswith("'gay'") for tag in logged) == [False, True]


def test_the_walk_throughs_of_examine(tmp_path, page):
    biographies().to_csv(tmp_path / "bios.csv", index=False)
    x, y, _ = tinted(160, agreement=0.8)
    for label, name in enumerate(("lower", "upper")):
        as_files(x[y == label], tmp_path / "photos" / name)
    for language, text in typed("docs/examine.md"):
        call(
            *([sys.executable, "-c"] if language == "python" else ["bash", "-ec"]),
            text,
            cwd=tmp_path,
        )
    boxes = []
    for folder in ("compared", "examined", "tuned"):
        opened(page, tmp_path / folder / "examination.html")
        boxes.append(page.inner_text("#verdict"))
        assert page.locator("#comparison table").count() == 2
    assert page.locator("#meaning img").count() >= 8
    assert boxes[0] == boxes[1]
    before, after = re.search(r"whose sex is '.', goes from (.*)% to (.*?)%", boxes[0]).groups()
    assert float(after) > float(before) + 20
    assert len(tags_in_mlflow("examination of before and after on scored.csv")) == 1
