"""What the blocks share: reading results, and spelling means, tables and verdicts."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from benchmarks.harness import PROVENANCE
from cmbrl.flows.sweep.results import spelt_mean

NOT_MEASURED = "not measured"


@dataclass(frozen=True)
class Results:
    folder: Path

    def __call__(self, name: str, **wanted: object) -> pd.DataFrame:
        """The rows with those values. `FileNotFoundError` if the benchmark has not been run."""
        rows = pd.read_csv(self.folder / f"{name}.csv", na_values=[""], keep_default_na=False)
        return where(rows.drop(columns=PROVENANCE, errors="ignore"), **wanted)

    def average(self, name: str, column: str, /, **wanted: object) -> float:
        """NaN if it has not been measured."""
        try:
            return float(self(name, **wanted).reindex(columns=[column])[column].mean())
        except FileNotFoundError:
            return float("nan")

    def source(self, name: str) -> str:
        """Name the command, the commit and the machine that gave the rows, or all of them."""
        rows = pd.read_csv(self.folder / f"{name}.csv", dtype=str, keep_default_na=False)
        commands, commits, machines = (rows[column].unique() for column in PROVENANCE)
        if len(machines) > 1:  # The rows say which instructions each processor had.
            machines = dict.fromkeys(re.sub(" with [^,]*", "", machine) for machine in machines)
        spelt = " and ".join(f"`python -m benchmarks {command}`" for command in commands)
        return f"{spelt} at {', '.join(commits)}, on {', and on '.join(machines)}."


def where(rows: pd.DataFrame, /, **wanted: object) -> pd.DataFrame:
    for column, value in wanted.items():
        rows = rows[rows[column].isin(value if isinstance(value, tuple) else [value])]
    return rows


def mean(rows: pd.DataFrame, column: str, digits: int = 1, scale: float = 100) -> str:
    """The mean and standard deviation over seeds, of each seed's mean."""
    if column not in rows or not rows[column].count():
        return NOT_MEASURED
    by_seed = scale * rows.groupby("seed")[column].mean()
    return spelt_mean(by_seed.mean(), by_seed.std(), digits)


def seeds(rows: pd.DataFrame) -> int:
    return int(rows["seed"].nunique())


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return str(tabulate(list(rows), header, "github", disable_numparse=True))
