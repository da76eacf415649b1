"""The blocks of docs/speed.md."""

import pandas as pd

from benchmarks.pages.tables import Results, table, target, targets
from benchmarks.speed.kernels import BACKBONES


def _plain(rows: pd.DataFrame) -> str:
    def spelt(value: object) -> object:
        if pd.isna(value):
            return ""
        return (
            (f"{value:,.0f}" if value >= 100 else f"{value:.3g}")
            if isinstance(value, float)
            else value
        )

    return table([name.replace("_", " ").capitalize() for name in rows], rows.map(spelt).to_numpy())


def as_measured(results: Results, name: str) -> str:
    return _plain(results(name))


def sweeps(results: Results) -> str:
    found, tiny = results("sweeps"), results("sweeps", sweep="tiny cells")
    parts = [_plain(found[["sweep", "cells", "seconds", "seconds_in_a_cell", "gigabytes"]])]
    for row in tiny.itertuples():
        parts.append(
            f"The tiny sweep held {row.gigabytes_second_fifth:.2f} GB in its second fifth, and "
            f"{row.gigabytes_last_fifth:.2f} GB in its last."
        )
    return "\n\n".join(parts)


def speed_targets(results: Results) -> str:
    def figure(name: str, column: str, **wanted: object) -> float:
        return results.average(name, column, **wanted)

    def loop(variant: str, column: str = "time") -> float:
        return figure("kernels", column, variant=variant)

    def run(column: str, part: str = "dvc repro") -> float:
        return figure("pipeline", column, part=part)

    def rows(column: str, count: int = 500_000) -> float:
        return figure("size", column, data="table", rows=count)

    one, two = (figure("sweeps", "seconds", sweep=name) for name in ("one worker", "two workers"))
    at_most = [
        ("`dvc repro` from nothing", run("seconds"), 180, "{:.0f} s"),
        ("Its memory", run("gigabytes"), 3, "{:.1f} GB"),
        ("`cmbrl --help`", run("seconds", "cmbrl --help"), 1, "{:.2f} s"),
        (
            "A fit on 10,000 rows, over release 0.1.0's",
            figure("fit", "seconds") / figure("fit", "release_seconds"),
            1,
            "{:.2f} times",
        ),
        ("500,000 rows of 100 columns", rows("seconds"), 162, "{:.0f} s"),
        ("Their memory", rows("gigabytes"), 4, "{:.1f} GB"),
        ("Their time over 50,000's", rows("seconds") / rows("seconds", 50_000), 12, "{:.1f} times"),
        (
            "A VAE step over its floor",
            loop("default") / loop("default", "floor"),
            2,
            "{:.1f} times",
        ),
        ("A sweep's overhead per cell", figure("sweeps", "overhead_per_cell"), 1.5, "{:.2f} s"),
        ("Rerunning 200 finished cells", figure("sweeps", "rerun_seconds"), 10, "{:.1f} s"),
    ]
    at_least = [
        ("Two workers, as fast as one", one / two, 1.6, "{:.2f} times"),
        ("Prediction, as fast as Eq. 7", loop("optimize") / loop("encoder"), 50, "{:.0f} times"),
        *(
            (f"Extraction, of `{b}` alone", loop(b, "floor") / loop(b), 0.9, "{:.0%}")
            for b in BACKBONES
        ),
    ]
    return targets(
        *(target(*row, most=True) for row in at_most), *(target(*row) for row in at_least)
    )
