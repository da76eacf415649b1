"""Type every command and example of the README and the walk-throughs, in their order."""

import os
import re
import signal
import sys

import numpy as np
import pandas as pd
import pytest

from cmbrl.flows.servers import answers, free_port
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
