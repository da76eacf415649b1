"""What the blocks share: reading results, and spelling means, tables and verdicts."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from cmbrl.flows.sweep.results import spelt_mean

NOT_MEASURED = "not measured"


@dataclass(frozen=True)
class Results:
    folder: Path

    def __call__(self, name: str, **wanted: object) -> pd.DataFrame:
        """The rows with those values. `FileNotFoundError` if the benchmark has not been run."""
        rows = pd.read_csv(self.folder / f"{name}.csv", na_values=[""], keep_default_na=False)
        return where(_with_every_domain(rows) if name.startswith("table3") else rows, **wanted)

    def average(self, name: str, column: str, /, **wanted: object) -> float:
        """NaN if it has not been measured."""
        try:
            return float(self(name, **wanted).reindex(columns=[column])[column].mean())
        except FileNotFoundError:
            return float("nan")

    def source(self, name: str) -> str:
        about = json.loads((self.folder / f"{name}.json").read_bytes())
        warning = "" if about["finished"] else " **It was interrupted, so rows are missing.**"
        version = about.get("version", "0.1.0")
        return (
            f"`python -m benchmarks {name}` with cmbrl {version}, on {about['machine']}.{warning}"
        )


def _with_every_domain(rows: pd.DataFrame) -> pd.DataFrame:
    """An interrupted seed lacks some domains, and its average would mislead."""
    run, data = (rows.groupby(keys) for keys in (["data", "backbone", "method", "seed"], "data"))
    return rows[run["test_domain"].transform("nunique") == data["test_domain"].transform("nunique")]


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


def target(what: str, found: float, bound: float, spelling: str, most: bool = False) -> list[str]:
    """A row of a table of targets. The bound is a least value, unless it is a `most`."""
    wanted = f"{'≤' if most else '≥'} {spelling.format(bound)}"
    if pd.isna(found):
        return [what, wanted, NOT_MEASURED, ""]
    met = found <= bound if most else found >= bound
    return [what, wanted, spelling.format(found), "yes" if met else "**no**"]


def targets(*rows: list[str]) -> str:
    return table(["Target", "Bound", "Measured", "Met"], rows)
