"""The blocks on the selector."""

import pandas as pd

from benchmarks.blanket.graphs import MADE_UP
from benchmarks.blanket.selectors import SELECTORS
from benchmarks.pages.tables import (
    NOT_MEASURED,
    Results,
    mean,
    seeds,
    table,
    where,
)

LINEAR = ("median-split", "continuous")


def _seconds(rows: pd.DataFrame) -> str:
    return f"{rows['seconds'].mean():.1f}" if len(rows) else NOT_MEASURED


def recovery(results: Results) -> str:
    found = results("recovery")
    parts = [where(found, selector=name) for name in SELECTORS]
    rows = [
        [family, *(mean(where(part, family=family), "f1", 2, 1) for part in parts)]
        for family in (*LINEAR, *MADE_UP)
    ]
    rows.append(["Seconds per table", *(_seconds(part) for part in parts)])
    counts = [(part["tests"] / part["tested"]).mean() for part in parts]
    rows.append(["Tests per column", *(f"{count:.1f}" if count > 0 else "" for count in counts)])
    return table(["F1", *SELECTORS], [*rows, ["Seeds", *map(seeds, parts)]])


def null(results: Results) -> str:
    rows = [
        [name, f"{(part['selected'] > 0).sum()} of {len(part)}"]
        for name, part in results("null").groupby("selector", sort=False)
    ]
    return table(["Selector", "Runs that select anything"], rows)
