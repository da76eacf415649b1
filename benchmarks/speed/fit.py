"""One fit on 10,000 rows of 30 columns, by the present code and by release 0.1.0 in turn."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.harness import Bench, Trial
from benchmarks.own_data.forms import STRENGTHS, synthetic
from benchmarks.speed.commands import RELEASE, checkout
from benchmarks.stamps import PROJECT
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

ROWS, COLUMNS = 10_000, 30
FIT = """
import sys, time, numpy, cmbrl
x, y, domain = numpy.load(sys.argv[1]).values()
kind = cmbrl.CMBRLRegressor if y.dtype.kind == "f" else cmbrl.CMBRLClassifier
kind(params={"predictor.max_steps": 5, "blanket.max_steps": 5}).fit(x[:200], y[:200], domain[:200])
started = time.perf_counter()
kind(random_state=0).fit(x, y, domain)
print(time.perf_counter() - started)
"""
"""The first, tiny fit pays for the imports."""


def _seconds(code: Path, table: Path) -> float:
    command = [sys.executable, "-c", FIT, str(table)]
    return float(subprocess.run(command, cwd=code, capture_output=True, check=True).stdout)


def _case(task: str, shortcut: bool, seed: int) -> Json:
    rng, domain = numpy_generator(seed, "fit"), np.arange(ROWS) % 3
    causes, y = synthetic(rng, ROWS, 2 if task == "classes" else None)
    x = np.hstack([causes, rng.normal(size=(ROWS, COLUMNS - causes.shape[1]))])
    x[:, -1] += shortcut * STRENGTHS[domain] * stats.zscore(y)
    with checkout(RELEASE) as folder:
        np.savez(table := folder / "table.npz", x=x, y=y, domain=domain)
        return {"seconds": _seconds(PROJECT, table), "release_seconds": _seconds(folder, table)}


def trials(bench: Bench) -> Iterator[Trial]:
    for seed, task, shortcut in product(bench.seeds(1), ("classes", "numbers"), (False, True)):
        key = {"task": task, "shortcut": shortcut, "seed": seed}
        yield Trial(key, partial(_case, task, shortcut, seed))
