"""Phase II on 256 latents, through the selector, by the present code and by release 0.1.0."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Trial
from benchmarks.lab import Lab
from benchmarks.speed.commands import RELEASE, checkout
from benchmarks.stamps import PROJECT
from cmbrl.inputs.dataset import Array
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

LATENTS, CAUSES = 256, 40
SELECT = """
import json, sys, time, numpy, cmbrl
x, y = numpy.load(sys.argv[1]).values()
cmbrl.MarkovBlanketSelector(random_state=0).fit(x[::50, :2], y[::50])
started = time.perf_counter()
selector = cmbrl.MarkovBlanketSelector(params={"blanket.lenient": True}, random_state=0)
kept = selector.fit(x, y).get_support(indices=True)
print(json.dumps([time.perf_counter() - started, kept.tolist()]))
"""
"""The first, tiny fit pays for the imports. The second is lenient, as Phase II is in a run."""


def _select(code: Path, table: Path, prefix: str = "") -> Json:
    command = [sys.executable, "-c", SELECT, str(table)]
    seconds, kept = json.loads(subprocess.check_output(command, cwd=code))
    return {f"{prefix}seconds": seconds, f"{prefix}selected": len(kept)}


def _drawn(rows: int, classes: int, seed: int) -> tuple[Array, Array]:
    rng = numpy_generator(seed, "phase 2")
    x, weights = rng.normal(size=(rows, LATENTS)), rng.normal(0, 0.5, (CAUSES, classes))
    return x, (x[:, :CAUSES] @ weights + rng.gumbel(size=(rows, classes))).argmax(1)


def _pacs(bench: Bench) -> tuple[Array, Array]:
    data = {"source": "pacs", "folder": str(bench.file("PACS")), "test_domain": "photo"}
    rows = Lab().latents(bench.params(bench.first_seed, {"data": data, "latent.size": LATENTS}))[1]
    return rows.x.numpy(), rows.y.numpy()


def _case(data: Callable[[], tuple[Array, Array]]) -> Json:
    x, y = data()
    with checkout(RELEASE) as folder:
        np.savez(table := folder / "table.npz", x=x, y=y)
        found = _select(PROJECT, table) | _select(folder, table, "release_")
    return {"rows": len(x), "latents": x.shape[1], **found}


def trials(bench: Bench) -> Iterator[Trial]:
    yield Trial({"data": "PACS"}, partial(_case, partial(_pacs, bench)))
    for rows, classes in ((6_000, 7), (20_000, 2)):
        drawn = partial(_drawn, rows, classes, bench.first_seed)
        yield Trial({"data": f"{CAUSES} causes, {classes} classes"}, partial(_case, drawn))
