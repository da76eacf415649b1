"""`cmbrl run` on 10,000 rows, beside the last commit without references and rehearsal."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

from benchmarks.harness import Bench, Trial
from benchmarks.own_data.forms import synthetic
from benchmarks.speed.commands import CMBRL, checkout, timed
from benchmarks.speed.fit import COLUMNS, ROWS
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

BEFORE = "0c04888"


def _seconds(table: pd.DataFrame, commit: str) -> float:
    with checkout(commit) as folder:
        table.to_csv(folder / "table.csv", index=False)
        roles = "--target=y", "--domain=site", "--test-domain=3"
        return timed(folder, *CMBRL, "run", "table.csv", *roles, "--out=run").seconds


def _case(task: str, seed: int) -> Json:
    rng = numpy_generator(seed, "run")
    causes, y = synthetic(rng, ROWS, 2 if task == "classes" else None)
    noise = pd.DataFrame(rng.normal(size=(ROWS, COLUMNS - causes.shape[1]))).add_prefix("noise")
    table = causes.join(noise).assign(y=y, site=np.arange(ROWS) % 4)
    return {"seconds": _seconds(table, "HEAD"), "seconds_before": _seconds(table, BEFORE)}


def trials(bench: Bench) -> Iterator[Trial]:
    for seed, task in product(bench.seeds(3), ("classes", "numbers")):
        yield Trial({"task": task, "seed": seed}, partial(_case, task, seed))
