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


def speed_targets(results: Results) -> str:
    run, size = results("pipeline").set_index("part"), results("size", data="table")
    loops, sweeps = results("kernels").set_index("variant"), results("sweeps").set_index("sweep")
    over_floor, tiny = loops["time"] / loops["floor"], sweeps.loc["tiny cells"]
    return targets(
        target("`dvc repro` from nothing", run["seconds"]["dvc repro"], 180, "{:.0f} s", most=True),
        target("Its memory", run["gigabytes"]["dvc repro"], 3, "{:.1f} GB", most=True),
        target("`cmbrl --help`", run["seconds"]["cmbrl --help"], 1, "{:.2f} s", most=True),
        target(
            "A VAE step over its matrix products",
            over_floor["default"],
            2,
            "{:.1f} times",
            most=True,
        ),
        target(
            "Prediction, as fast as Eq. 7",
            loops["time"]["optimize"] / loops["time"]["encoder"],
            50,
            "{:.0f} times",
        ),
        *(
            target(f"Extraction, of `{name}` alone", 1 / over_floor[name], 0.9, "{:.0%}")
            for name in BACKBONES
        ),
        target("500,000 rows of 100 columns", size["gigabytes"].max(), 4, "{:.1f} GB", most=True),
        target(
            "Their time over that of 50,000",
            size["seconds"].iloc[1] / size["seconds"].iloc[0],
            12,
            "{:.1f} times",
            most=True,
        ),
        target(
            "Orchestration and tracking per cell",
            tiny["overhead_per_cell"],
            1.5,
            "{:.2f} s",
            most=True,
        ),
        target(
            "Two workers, as fast as one",
            sweeps["seconds"]["one worker"] / sweeps["seconds"]["two workers"],
            1.6,
            "{:.2f} times",
        ),
        target(
            "Rerunning a finished sweep of 200 cells",
            tiny["rerun_seconds"],
            10,
            "{:.1f} s",
            most=True,
        ),
    )
