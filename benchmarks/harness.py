"""A benchmark is a list of trials. Each gives one row of its CSV file, which is saved at once."""

import json
import os
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

from benchmarks.stamps import stamp
from cmbrl import __version__
from cmbrl.errors import InputError
from cmbrl.flows.sweep.cell import code_digest
from cmbrl.inputs.tables.output import write_csv
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.storage.files import write_json
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import CPU, fast_bfloat16

RESULTS = Path(__file__).parent / "results"


class Trial(NamedTuple):
    key: Json
    """The columns that tell its row from all others."""
    run: Callable[[], Json]


@dataclass(frozen=True)
class Bench:
    data: Path
    first_seed: int = 0
    seed_count: int | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    recorded: list[Json] = field(default_factory=list)
    """The rows so far, for trials that depend on earlier ones."""

    def seeds(self, usual: int) -> range:
        return range(self.first_seed, self.first_seed + (self.seed_count or usual))

    def params(self, seed: int, values: Mapping[str, Any]) -> Params:
        return override(override(Params(seed=seed), values), self.values)

    def copy_of(self, name: str) -> str | None:
        """A data set's folder, or None, so that its loader downloads it or says how to."""
        return str(self.data / name) if (self.data / name).is_dir() else None

    def file(self, name: str) -> Path:
        if not (self.data / name).exists():
            raise InputError(f"There is no {self.data / name}. docs/datasets.md says where it is.")
        return self.data / name


def record(
    trials: Iterable[Trial], path: Path, bench: Bench, keep: bool, only: Sequence[tuple[str, str]]
) -> None:
    """A run that was interrupted goes on where it stopped, unless the code has changed since."""
    about = path.with_suffix(".json")
    run = {
        "version": __version__,
        "code": code_digest(),
        "set": dict(bench.values),
        "machine": _machine(),
    }
    interrupted = about.exists() and json.loads(about.read_bytes()) == {**run, "finished": False}
    rows, stamped = bench.recorded, stamp(path.stem)
    rows.clear()
    if path.exists() and (keep or interrupted):
        rows += pd.read_csv(path, dtype=str, keep_default_na=False).to_dict("records")
    before = len(rows)
    for key, measure in trials:
        spelt = {name: str(value) for name, value in key.items()}
        wanted = all(any(spelt.get(k) == v for k, v in only if k == name) for name, _ in only)
        if wanted and not any(spelt.items() <= row.items() for row in rows):
            found = {k: f"{v:.6g}" if isinstance(v, float) else v for k, v in measure().items()}
            rows.append(spelt | found | stamped)
            write_csv(pd.DataFrame(rows, dtype=object), path)
            write_json(about, {**run, "finished": False})
            print(
                ", ".join(f"{name} {value}" for name, value in (spelt | found).items()), flush=True
            )
    if len(rows) > before or (rows and interrupted):
        write_json(about, {**run, "finished": True})


def _machine() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    cpu = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    bfloat16 = " and bfloat16" if fast_bfloat16(CPU) else ""
    return f"{os.cpu_count()} cores, {cpu}{bfloat16}, {gpu}"
