"""The blocks of docs/speed.md."""

import pandas as pd

from benchmarks.pages.tables import Results, table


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
