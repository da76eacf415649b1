"""A benchmark is a list of trials. Each gives one row of its CSV file, which is saved at once."""

import os
import platform
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from filelock import FileLock, Timeout

from cmbrl.datasets.sources import load_dataset
from cmbrl.errors import InputError
from cmbrl.flows.sweep.results import named_scores
from cmbrl.inputs.dataset import Dataset
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.steps.cache import StepCache
from cmbrl.steps.job import Job
from cmbrl.storage.files import staged_folder
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import CPU, fast_bfloat16

PROJECT = Path(__file__).parents[1]
RESULTS = PROJECT / "benchmarks" / "results"
PROVENANCE = ["command", "commit", "machine"]
"""The last columns of every row."""

_latest_dataset = lru_cache(maxsize=1)(load_dataset)


class Trial(NamedTuple):
    key: Json
    """The columns that tell its row from all others."""
    run: Callable[[], Json]


@dataclass(frozen=True)
class Bench:
    """One run of a benchmark: its options, and what its trials share."""

    name: str
    data: Path
    results: Path
    scratch: Path
    """A temporary folder for shared steps and locks."""
    first_seed: int = 0
    seed_count: int | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    only: Sequence[tuple[str, str]] = ()
    toy: bool = False

    def seeds(self, usual: int) -> range:
        return range(self.first_seed, self.first_seed + (self.seed_count or usual))

    def size(self, full: int, toy: int) -> int:
        return toy if self.toy else full

    def params(self, seed: int, values: Mapping[str, Any]) -> Params:
        return override(override(Params(seed=seed), values), self.values)

    def copy_of(self, name: str) -> str | None:
        """A data set's folder, or None, so that its loader downloads it or says how to."""
        return str(self.data / name) if (self.data / name).is_dir() else None

    def file(self, name: str) -> Path:
        if not (self.data / name).exists():
            raise InputError(f"There is no {self.data / name}. docs/datasets.md says where it is.")
        return self.data / name

    def dataset(self, params: Params) -> Dataset:
        return _latest_dataset(params.data, params.seed)

    def job(self, params: Params, last: str = "evaluate", scores_only: bool = False) -> Job:
        """Run the steps up to that one. Trials share those before the predictor."""
        job = Job(params, partial(self.dataset, params), scores_only=scores_only)
        return StepCache(self.scratch).run_all(job, last)

    def scores(self, params: Params) -> Json:
        return scores_of(self.job(params, scores_only=True))

    def recorded(self) -> list[Json]:
        """Read the rows so far, with every value as text."""
        if not (path := self.results / f"{self.name}.csv").exists():
            return []
        return pd.read_csv(path, dtype=str, keep_default_na=False).to_dict("records")

    def selects(self, row: Mapping[str, str]) -> bool:
        """Whether the row has, for each column that `only` names, one of its values."""
        return all((name, row.get(name)) in self.only for name, _ in self.only)

    @property
    def command(self) -> str:
        """The benchmark's name, and the options that change its figures."""
        words = [self.name, *["--toy"] * self.toy]
        words += [f"--first-seed {self.first_seed}"] * bool(self.first_seed)
        return " ".join([*words, *(f"--set {key}={value}" for key, value in self.values.items())])


def scores_of(job: Job) -> Json:
    metrics = job.evaluation.metrics
    return {
        **named_scores(metrics["test"]),
        **named_scores(metrics["validation"], "validation_"),
        "invariance": metrics["invariance"]["status"],
        "blanket": metrics["blanket"]["size"],
        "latents": metrics["blanket"]["candidates"],
    }


def record(trials: Iterable[Trial], bench: Bench) -> None:
    """Run the selected trials that have no row yet, and that no other process is running."""
    provenance = {"command": bench.command, "commit": commit_of(PROJECT), "machine": _machine()}
    for trial in trials:
        key = {name: str(value) for name, value in trial.key.items()}
        if not bench.selects(key):
            continue
        with suppress(Timeout), _lock(bench, key).acquire(timeout=0):
            if any(key.items() <= row.items() for row in bench.recorded()):
                continue
            found = {name: _rounded(value) for name, value in trial.run().items()}
            with _lock(bench, "rows"):
                _write([*bench.recorded(), key | provenance | found], bench)
            print(", ".join(f"{k} {v}" for k, v in (key | found).items()), flush=True)


@contextmanager
def replacing_rows(bench: Bench) -> Iterator[None]:
    """Drop the selected rows. They come back if the block measures nothing in their place."""
    before = bench.recorded()
    _write(others := [row for row in before if not bench.selects(row)], bench)
    try:
        yield
    finally:
        if len(bench.recorded()) == len(others):
            _write(before, bench)


def _rounded(value: object) -> object:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _lock(bench: Bench, name: object) -> FileLock:
    return FileLock(bench.scratch / "locks" / sha256(repr(name).encode()).hexdigest())


def _write(rows: Sequence[Json], bench: Bench) -> None:
    name, table = f"{bench.name}.csv", pd.DataFrame(rows, dtype=object)
    if not rows:
        (bench.results / name).unlink(missing_ok=True)
        return
    with staged_folder(bench.results) as new:
        table[[*table.columns.drop(PROVENANCE), *PROVENANCE]].to_csv(new / name, index=False)


def commit_of(project: Path) -> str:
    """Name a checkout's commit. It ends in + if the library has changes that are not committed."""

    def git(*arguments: str) -> str:
        found = subprocess.run(["git", *arguments], cwd=project, capture_output=True, text=True)
        return found.stdout.strip()

    changed = git("status", "--porcelain", "cmbrl", "flows")
    return (git("rev-parse", "--short=7", "HEAD") or "unknown") + "+" * bool(changed)


def _machine() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    cpu = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    bfloat16 = " and bfloat16" if fast_bfloat16(CPU) else ""
    return f"{os.cpu_count()} cores, {cpu}{bfloat16}, {gpu}"
