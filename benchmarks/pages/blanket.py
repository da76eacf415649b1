"""The blocks of docs/selector.md."""

import pandas as pd

from benchmarks.blanket.graphs import MADE_UP
from benchmarks.blanket.scaling import COLUMNS
from benchmarks.blanket.selectors import PEERS, SELECTORS
from benchmarks.pages.tables import (
    NOT_MEASURED,
    Results,
    mean,
    seeds,
    table,
    target,
    targets,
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


def blanket_targets(results: Results) -> str:
    own, first = results("recovery", selector="cmbrl"), results("recovery", seed=0)
    f1 = first.groupby(["selector", "family"])["f1"].mean().unstack()
    f1 = f1.reindex(index=list(SELECTORS), columns=[*LINEAR, *MADE_UP])
    linear, made_up = (f1[list(half)].mean(axis=1, skipna=False) for half in (LINEAR, MADE_UP))
    overall = (linear + made_up) / 2
    seconds = first.groupby("selector")["seconds"].mean().reindex(list(SELECTORS))
    by_rows = (
        results("scaling", selector="cmbrl", columns=COLUMNS).groupby("rows")["seconds"].mean()
    )
    return targets(
        target(
            "F1 on the networks, median-split",
            where(own, family="median-split")["f1"].mean(),
            0.73,
            "{:.2f}",
        ),
        target(
            "The same, continuous", where(own, family="continuous")["f1"].mean(), 0.82, "{:.2f}"
        ),
        *(
            target(
                f"F1 over {peer}, linear and nonlinear alike",
                overall["cmbrl"] - overall[peer],
                0,
                "{:+.2f}",
            )
            for peer in PEERS
        ),
        *(
            target(f"Times as fast as {peer}", seconds[peer] / seconds["cmbrl"], 5, "{:.1f}")
            for peer in ("hidimstat", "pyimpetus")
        ),
        target(
            "Null runs that select anything",
            (results("null", selector="cmbrl")["selected"] > 0).mean(),
            0.1,
            "{:.0%}",
            most=True,
        ),
        target(
            "Runs with at most 4 N tests", (own["tests"] <= 4 * own["tested"]).mean(), 0.9, "{:.0%}"
        ),
        target(
            "Time for ten times the rows, at worst",
            (by_rows / by_rows.shift()).max(),
            12,
            "{:.1f} times",
            most=True,
        ),
    )
