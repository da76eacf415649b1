"""What the blocks share: reading results, and spelling means, tables and verdicts."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from benchmarks.stamps import STAMP, measured_code
from cmbrl.flows.sweep.results import spelt_mean

NOT_MEASURED = "not measured"


@dataclass(frozen=True)
class Results:
    folder: Path

    def __call__(self, name: str, **wanted: object) -> pd.DataFrame:
        """The rows with those values. `FileNotFoundError` if the benchmark has not been run."""
        rows = pd.read_csv(self.folder / f"{name}.csv", na_values=[""], keep_default_na=False)
        return where(rows.drop(columns=STAMP, errors="ignore"), **wanted)

    def average(self, name: str, column: str, /, **wanted: object) -> float:
        """NaN if it has not been measured."""
        try:
            return float(self(name, **wanted).reindex(columns=[column])[column].mean())
        except FileNotFoundError:
            return float("nan")

    def source(self, name: str) -> str:
        """Say what gave the rows, and which of them are older than the code that they measure."""
        about = json.loads((self.folder / f"{name}.json").read_bytes())
        rows = pd.read_csv(self.folder / f"{name}.csv", dtype=str).reindex(columns=STAMP)
        commits, old = rows["commit"].fillna("unknown"), rows["code"] != measured_code(name)
        parts = [f"`python -m benchmarks {name}` at {_listed(commits)}, on {about['machine']}."]
        if old.all():
            parts.append("*The code that it measures has changed since.*")
        elif old.any():
            count = f"{old.sum()} of its {len(old)} rows, from {_listed(commits[old])},"
            parts.append(f"*{count} are older than the code that they measure.*")
        if not about["finished"]:
            parts.append("**It was interrupted, so rows are missing.**")
        return " ".join(parts)


def _listed(commits: pd.Series) -> str:
    return ", ".join(commits.unique())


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
