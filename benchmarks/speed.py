"""The time and memory of what users wait for. Run it on an idle machine.

Each piece of work runs in a new process, with an empty folder and cache, through the public
interface alone. So CMBRL_BENCHMARK_PYTHON can name the Python of another checkout, to measure that.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
from pyarrow import csv
from ruamel.yaml import YAML
from scipy import stats

from benchmarks.harness import Bench, Trial, commit_of
from benchmarks.own_data.forms import STRENGTHS, synthetic
from cmbrl.datasets.synthetic import planted_table
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

SAMPLE_SECONDS = 0.1
STORES = ("CMBRL_HOME", "PREFECT_HOME", "PREFECT_API_URL", "MLFLOW_TRACKING_URI", "DVC_ROOT")
"""The variables that would let a command use stores or servers that exist already."""
FIT = """
import json, pathlib, sys, time, numpy, cmbrl
x, y, domain = numpy.load("table.npz").values()
short = {"predictor.max_steps": 5, "blanket.max_steps": 5}
cmbrl.CMBRLClassifier(params=short).fit(x[:200], y[:200], domain[:200])
started, used = time.perf_counter(), time.process_time()
cmbrl.CMBRLClassifier(params=json.loads(sys.argv[1]), random_state=0).fit(x, y, domain)
times = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - used}
pathlib.Path("times.json").write_text(json.dumps(times))
"""
"""The first, tiny fit pays for the imports."""
CALL = """
import json, pathlib, sys, time, pandas, cmbrl
from sklearn.ensemble import HistGradientBoostingClassifier
x = pandas.read_parquet("table.parquet")
y, p, domain = x.pop("label"), x.pop("p"), x.pop("site")
{before}
started, used = time.perf_counter(), time.process_time()
{timed}
times = {{"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - used}}
pathlib.Path("times.json").write_text(json.dumps(times))
"""
SAVE_MODEL = """
import json, sys, pandas, cmbrl
x = pandas.read_csv("heart.csv", dtype=str)
model = cmbrl.CMBRLClassifier(params=json.loads(sys.argv[1]), random_state=0)
y, domain = x.pop("disease"), x.pop("hospital")
model.fit(x, y, domain).save("model")
"""


def _python() -> str:
    return os.path.abspath(os.environ.get("CMBRL_BENCHMARK_PYTHON", sys.executable))


def _checkout(empty: Path) -> Path:
    """Find the checkout whose library that Python imports."""
    code = "import importlib.util as util; print(util.find_spec('cmbrl').origin)"
    return Path(subprocess.check_output([_python(), "-c", code], cwd=empty, text=True)).parents[1]


def measure_python(folder: Path, *arguments: str, **variables: str) -> Json:
    """Run Python with those arguments. The memory is the peak of the sum over its processes."""
    env = {name: value for name, value in os.environ.items() if name not in STORES} | variables
    env["CMBRL_CACHE"] = str(folder / ".cache")
    env["PATH"] = os.pathsep.join([os.path.dirname(_python()), env["PATH"]])
    peak, started, before = 0, time.perf_counter(), os.times()
    with tempfile.TemporaryFile("w+") as log:
        command = [_python(), *arguments]
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=env)
        while process.returncode is None:
            with suppress(psutil.Error):
                family = [own := psutil.Process(process.pid), *own.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            with suppress(subprocess.TimeoutExpired):
                process.wait(SAMPLE_SECONDS)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read()[-3_000:]}")
    seconds, after = time.perf_counter() - started, os.times()
    used = after.children_user + after.children_system
    used -= before.children_user + before.children_system
    return {"seconds": seconds, "cpu_seconds": used, "gigabytes": peak / 1e9}


def _train(bench: Bench, folder: Path, *arguments: str) -> Json:
    options = [f"--set={key}={value}" for key, value in bench.values.items()]
    return measure_python(folder, "-m", "cmbrl", *arguments, *options, "--out=out")


def _write_planted(folder: Path, rows: int, columns: int, seed: int) -> tuple[str, ...]:
    """Write a table of four domains with a shortcut, and return the arguments that name it."""
    table = planted_table(seed, rows=rows // 4, columns=columns - 1)
    frame = table.x.round(4).assign(site=table.domain, label=table.y)
    csv.write_csv(pa.Table.from_pandas(frame), folder / "table.csv")
    return "table.csv", "--target=label", "--domain=site"


def _fit(bench: Bench, folder: Path, seed: int, shortcut: bool) -> Json:
    rng, rows = numpy_generator(seed, "fit"), bench.size(10_000, toy=300)
    (causes, y), domain = synthetic(rng, rows, classes=2), np.arange(rows) % 3
    x = np.hstack([causes, rng.normal(size=(rows, 30 - causes.shape[1]))])
    x[:, -1] += shortcut * STRENGTHS[domain] * stats.zscore(y)
    np.savez(folder / "table.npz", x=x, y=y, domain=domain)
    process = measure_python(folder, "-c", FIT, json.dumps(dict(bench.values)))
    return process | json.loads((folder / "times.json").read_bytes())


def _call(before: str, timed: str, bench: Bench, folder: Path, seed: int) -> Json:
    """Time a statement on a table of 100,000 rows. Of its 100 columns, 5 are categories."""
    rng, rows = numpy_generator(seed, "call"), bench.size(100_000, toy=2_000)
    table = pd.DataFrame(rng.normal(size=(rows, 100))).add_prefix("c")
    p = 1 / (1 + np.exp(-table.iloc[:, :10] @ rng.normal(size=10)))
    for name in table.columns[:5]:
        table[name] = pd.qcut(table[name], 4, ["none", "mild", "bad", "severe"])
    table = table.assign(p=p, label=rng.random(rows) < p, site=np.arange(rows) % 4)
    table.to_parquet(folder / "table.parquet")
    code = CALL.format(before=before, timed=timed)
    process = measure_python(folder, "-c", code, json.dumps(dict(bench.values)))
    return process | json.loads((folder / "times.json").read_bytes())


_examine = partial(_call, "cmbrl.examine(p[:500], x[:500])", "cmbrl.examine(p, x, y, None, domain)")
_boosting = partial(_call, "", "HistGradientBoostingClassifier().fit(x, y)")
_rows = partial(
    _call,
    "x = x.iloc[:2000, :12]; model = cmbrl.CMBRLClassifier(params=json.loads(sys.argv[1]))\n"
    "model.fit(x, y[:2000]).predict(x); rows = [x[i : i + 1] for i in range(1000)]",
    "for row in rows: model.predict(row)",
)


def _run(bench: Bench, folder: Path, seed: int) -> Json:
    roles = "--target=disease", "--domain=hospital", "--test-domain=budapest", f"--seed={seed}"
    return _train(bench, folder, "run", str(bench.file("tables/heart.csv")), *roles)


def _repro(bench: Bench, folder: Path, seed: int) -> Json:
    """A fresh clone of the last commit, which borrows the environment's other packages."""
    clone = folder / "clone"
    subprocess.run(["git", "clone", "--quiet", _checkout(folder), clone], check=True)
    (clone / "cmbrl" / "flows").symlink_to(clone / "flows")  # As it installs.
    yaml = YAML()
    params = yaml.load(clone / "params.yaml")
    for key, value in {"seed": seed, **bench.values}.items():
        section, _, name = key.rpartition(".")
        (params[section] if section else params)[name] = value
    if bench.toy:
        params["data"]["rows"] = 300
    yaml.dump(params, clone / "params.yaml")
    return measure_python(clone, "-m", "dvc", "repro", PYTHONPATH=str(clone))


def _predict(bench: Bench, folder: Path, seed: int) -> Json:
    table = pd.read_csv(bench.file("tables/heart.csv"), dtype=str)
    table.to_csv(folder / "heart.csv", index=False)
    table.sample(100, random_state=seed).to_csv(folder / "new.csv", index=False)
    measure_python(folder, "-c", SAVE_MODEL, json.dumps(dict(bench.values)))
    return measure_python(
        folder, "-m", "cmbrl", "predict", "model", "new.csv", "--out=predictions.csv"
    )


def _sweep(bench: Bench, folder: Path, seed: int) -> Json:
    cells = "--test-domain=3 --seeds=1" if bench.toy else "--seeds=5"
    table = _write_planted(folder, 400, 10, seed)
    return _train(bench, folder, "sweep", *table, "--methods=cmbrl", *cells.split())


def _large(bench: Bench, folder: Path, seed: int) -> Json:
    table = _write_planted(folder, bench.size(500_000, toy=400), bench.size(100, toy=10), seed)
    return _train(bench, folder, "run", *table, "--test-domain=3")


WORK: dict[str, tuple[str, Callable[[Bench, Path, int], Json]]] = {
    "fit": ("`fit` on 10,000 rows of 30 columns", partial(_fit, shortcut=False)),
    "fit-shortcut": ("The same with a shortcut", partial(_fit, shortcut=True)),
    "run": ("A first `cmbrl run` on `heart.csv`", _run),
    "repro": ("`dvc repro` in a fresh clone", _repro),
    "predict": ("`cmbrl predict` on 100 rows", _predict),
    "rows": ("1,000 calls of `predict` on one row of 12 columns", _rows),
    "examine": ("`examine` on 100,000 rows of 100 columns", _examine),
    "boosting": ("Peer: one fit of scikit-learn's boosting on those", _boosting),
    "sweep": ("`cmbrl sweep` of 20 cells, on 400 rows", _sweep),
    "large": ("`cmbrl run` on 500,000 rows of 100 columns", _large),
}
"""Each with its row's heading in the docs."""


def _case(bench: Bench, work: str, seed: int) -> Json:
    with tempfile.TemporaryDirectory(dir=bench.scratch) as name:
        commit = commit_of(_checkout(Path(name)))
        return WORK[work][1](bench, Path(name), seed) | {"commit": commit}


def trials(bench: Bench) -> Iterator[Trial]:
    for seed, work in product(bench.seeds(1), WORK):
        yield Trial({"work": work, "seed": seed}, partial(_case, bench, work, seed))
