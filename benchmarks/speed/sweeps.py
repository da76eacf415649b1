"""What orchestration costs a sweep, and what a second worker gains."""

import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.harness import Bench, Trial
from benchmarks.speed.commands import CMBRL, Usage, scratch, timed
from cmbrl.datasets.planted import planted_table
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.steps.job import Job
from cmbrl.storage.records import Json

TINY = {"blanket.max_steps": 10, "predictor.max_steps": 10}
SHORT = {"blanket.max_steps": 100, "predictor.max_steps": 200}
TINY_SEEDS, LONG_SEEDS = 50, 25
"""There are four domains, so four cells to a seed."""


def _write_table(folder: Path, rows: int) -> None:
    table = planted_table(0, rows=rows, nonlinear=True)
    table.x.assign(site=table.domain, label=table.y).to_csv(folder / "table.csv", index=False)


def _sweep(folder: Path, seeds: int, values: Json, *options: str) -> Usage:
    settings = [f"--set={key}={value}" for key, value in values.items()]
    data = ("table.csv", "--target", "label", "--domain", "site", "--methods", "cmbrl")
    command = (*CMBRL, "sweep", *data, "--seeds", str(seeds), *settings, "--out", "sweep")
    return timed(folder, *command, *options, OMP_NUM_THREADS="1")


def _directly(folder: Path) -> float:
    """The library's seconds for each of the tiny sweep's cells."""
    seconds = []
    for cell in sorted(folder.glob("sweep/cells/*/cell.json"))[:20]:
        params = override(Params(), json.loads(cell.read_bytes())["params"])
        started = time.perf_counter()
        Job(params).run_all()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def _tiny() -> Json:
    with scratch() as folder:
        _write_table(folder, 100)
        usage, again = (_sweep(folder, TINY_SEEDS, TINY) for _ in range(2))
        results, fifth = pd.read_csv(folder / "sweep" / "results.csv"), len(usage.memory) // 5
        return {
            **usage.figures(),
            "cells": int(results["mlflow_run_id"].count()),
            "seconds_in_a_cell": results["seconds"].mean(),
            "overhead_per_cell": usage.seconds / len(results) - _directly(folder),
            "gigabytes_second_fifth": statistics.median(usage.memory[fifth : 2 * fifth]),
            "gigabytes_last_fifth": statistics.median(usage.memory[-fifth:]),
            "rerun_seconds": again.seconds,
        }


def _long(workers: int) -> Json:
    with scratch() as folder:
        _write_table(folder, 1_000)
        usage = _sweep(folder, LONG_SEEDS, SHORT, "--workers", str(workers))
        cells = pd.read_csv(folder / "sweep" / "results.csv")["seconds"]
        return {**usage.figures(), "cells": len(cells), "seconds_in_a_cell": cells.mean()}


def trials(bench: Bench) -> Iterator[Trial]:
    yield Trial({"sweep": "tiny cells"}, _tiny)
    yield Trial({"sweep": "one worker"}, lambda: _long(1))
    yield Trial({"sweep": "two workers"}, lambda: _long(2))
