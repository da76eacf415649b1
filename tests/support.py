"""Small data and short trainings that the tests share."""

import os
import re
import shutil
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from cmbrl.flows.cli import main
from cmbrl.flows.environment import local_mlflow_uri
from cmbrl.flows.training import save_step
from cmbrl.inputs.reader import Setup
from cmbrl.inputs.tables.reader import TableReader
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.steps.graph import STAGES
from cmbrl.steps.job import Job
from cmbrl.utils.rows import Rows

PROJECT = Path(__file__).parents[1]
CMBRL = [sys.executable, "-m", "cmbrl"]
QUICK = {
    "latent.steps": 40,
    "latent.hidden": 32,
    "blanket.max_steps": 40,
    "predictor.max_steps": 60,
    "predictor.hidden": 32,
    "inference.steps": 5,
}
QUICK_OPTIONS = [f"--set={key}={value}" for key, value in QUICK.items()]
ROLES = {"data.target": "disease", "data.domain": "hospital"}
ROLE_OPTIONS = ["--target", "disease", "--domain", "hospital"]


def quick(*changes):
    params = override(Params(device="cpu"), QUICK)
    for change in changes:
        params = override(params, change)
    return params


@contextmanager
def local_store_named():
    """MLflow's functions find `runs:/` and `models:/` through this variable."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", local_mlflow_uri())
        yield


def rows_of(x, y, domain=None):
    y, count = np.asarray(y), len(y)
    u = torch.zeros(count, dtype=torch.long) if domain is None else torch.as_tensor(domain)
    discrete = y.dtype.kind != "f"
    return Rows(
        x=torch.as_tensor(np.array(x), dtype=torch.float32),
        y=torch.as_tensor(y, dtype=torch.long if discrete else torch.float32),
        u=u,
        group=torch.arange(count),
        origin=torch.arange(count),
        classes=int(y.max()) + 1 if discrete else None,
        domains=[str(number) for number in range(int(u.max()) + 1)],
    )


def hospital_table(rows=240, seed=0):
    rng = np.random.default_rng(seed)
    age, dose = rng.integers(30, 80, rows), rng.normal(2, 0.5, rows).round(2)
    pain = rng.choice(["none", "mild", "severe"], rows)
    risk = (age - 55) / 8 + 2 * (pain == "severe") - 0.7 + 0.5 * rng.normal(size=rows)
    visit = pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 300, rows), "D")
    return pd.DataFrame(
        {
            "hospital": np.resize(["north", "south", "east"], rows),
            "age": age,
            "dose": dose,
            "pain": pain,
            "visit": visit.strftime("%Y-%m-%d"),
            "disease": np.where(risk > 0, "yes", "no"),
        }
    )


def mixed_table(rows, seed):
    """Columns of every kind, in spellings that are easy to misread; a label; and parameters."""
    rng, table = np.random.default_rng(seed), hospital_table(rows, seed)
    x = table[["age", "pain"]].assign(
        dose=rng.normal(2, 0.5, rows).round(2),
        visit=pd.to_datetime(table["visit"]).dt.strftime("%d/%m/%Y"),
        income=[f"{amount:,}" for amount in rng.integers(500, 3_000_000, rows)],
        code=rng.choice(["042", "0042", "V58", "428"], rows),
        rate=rng.choice(["5%", "10%", "20%"], rows),
        smoker=rng.choice(["True", "False"], rows),
        rain=np.where(rng.random(rows) < 0.1, "T", rng.integers(0, 40, rows).astype(str)),
        tick=np.where(rng.random(rows) < 0.5, 1, np.nan),
        stay=pd.to_timedelta(rng.integers(0, 10**6, rows), "s"),
        notes=rng.choice(["dry cough", "no cough, sleeps well", "well"], rows),
    )
    data = {"categorical": ["rate", "smoker"], "text": ["notes"], "text_backbone": "none"}
    return x, table["disease"], {"data": data, "predictor.options.penalty": 0.01}


def fitted_reader(table, **data):
    """A table's reader, and its reading of the training rows."""
    setup, y = Setup(quick({"data": data})), np.arange(len(table)) % 2
    return TableReader.start(table, setup).fit(table, rows_of(y[:, None], y), setup)


def notes_of(work):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", UserWarning)
        work()
    return " ".join(str(found.message) for found in seen if found.category is UserWarning)


def predicted(model, source, *options, out=None):
    """What `cmbrl predict` writes."""
    out = out or source.with_name("predicted.out")
    assert main(["predict", str(model), str(source), "--out", str(out), *options]) == 0
    return pd.read_csv(out)


def write_images(folder, each=12, domains=("day", "dusk", "night"), classes=("dark", "light")):
    """domain/class/image, of mixed sizes. The second class is the brighter."""
    rng = np.random.default_rng(0)
    for domain in domains:
        for level, name in enumerate(classes):
            (folder / domain / name).mkdir(parents=True)
            for number in range(each):
                pixels = rng.integers(0, 100, (10 + number % 3, 12, 3)) + 140 * level
                Image.fromarray(pixels.astype("uint8")).save(
                    folder / domain / name / f"{number}.png"
                )
    return folder


def write_extensions(folder):
    """Write the modules of docs/extending.md, and return its other Python examples."""
    examples = []
    for code in re.findall(
        r"```python\n(.*?)```", (PROJECT / "docs/extending.md").read_text(), re.DOTALL
    ):
        if name := re.match(r"# (\w+\.py)\n", code):
            assert len(code.splitlines()) < 30
            (folder / name[1]).write_text(code)
        else:
            examples.append(code)
    return examples


def run_stages(params, out):
    """What `dvc repro` computes, without its servers. Each step reads the others' folders."""
    folders = {name: out.with_name(f"{out.name}-{name}") for name in STAGES} | {"evaluate": out}
    for name in STAGES:
        job = Job(params, with_baseline=True, folders=folders)
        job.run(name)
        save_step(job, name, folders[name])
    return out


def call(*command, cwd=None, status=0, **environment):
    """A command's output and errors, which must end with that status."""
    env = os.environ | environment
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def wait_until(condition, seconds=240, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return found


def program(name, *folders):
    """Without it a test is skipped, except in CI."""
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found
