"""The blocks on real tables and on planted shortcuts."""

import numpy as np
import pandas as pd

from benchmarks.own_data.forms import FORMS
from benchmarks.own_data.shortcuts import FOR_EACH_DOMAIN
from benchmarks.pages.tables import NOT_MEASURED, Results, table, where

SPLIT = ["table", "test_domain", "seed"]
PEERS = {
    "boosting": "Boosting",
    "linear": "Linear",
    "better": "The better of the two",
    "autogluon": "AutoGluon",
}
WAY = 0.9
HARMLESS = 0.05
"""A shortcut that costs boosting less skill than this leaves nothing to measure."""


def _by_table(results: Results, column: str) -> pd.DataFrame:
    """Average each model over the left-out domains of a table. One that lacks any gets NaN."""
    peers = results("real-peers").pivot(index=SPLIT, columns="model", values=column)
    own = results("real").set_index(SPLIT)[column].rename("cmbrl").dropna()
    splits = peers.reindex(own.index, columns=list(PEERS)).assign(cmbrl=own)
    return splits.groupby("table").mean(skipna=False)


def error_ratios(results: Results) -> pd.DataFrame:
    """Divide cmbrl's error on each table by each peer's."""
    errors = _by_table(results, "error")
    errors["better"] = errors[["boosting", "linear"]].min(axis=1, skipna=False)
    return errors[list(PEERS)].rdiv(errors["cmbrl"], axis=0)


def _geometric(ratios: pd.Series) -> float:
    return float(np.exp(np.log(ratios).mean()))


def _spelt(value: float, digits: int = 2) -> str:
    return NOT_MEASURED if np.isnan(value) else f"{value:.{digits}f}"


def _summary(ratios: pd.DataFrame) -> list[list[str]]:
    """Summarise each peer over the tables on which it was measured."""
    return [
        ["**Geometric mean**", *(f"**{_spelt(_geometric(ratios[name]))}**" for name in ratios)],
        ["Median", *(_spelt(ratios[name].median()) for name in ratios)],
        ["Ahead on", *(f"{(ratios[name] < 1).sum()} of {ratios[name].count()}" for name in ratios)],
    ]


def _headings(ratios: pd.DataFrame) -> list[str]:
    """Name the peers, and say if one has only some of the tables."""
    return [
        PEERS[name] + f", on {count} of them" * (count < len(ratios))
        for name, count in ratios.count().items()
    ]


def real(results: Results) -> str:
    ratios, quality, own = error_ratios(results), _by_table(results, "quality"), results("real")
    rows, seconds = [], own.groupby("table")["seconds"].mean()
    for name, row in ratios.iterrows():
        removed = where(own, table=name)["removed"]
        scores = (_spelt(quality[model].get(name, np.nan), 3) for model in ("cmbrl", "boosting"))
        counted = f"{removed.count()} of {len(removed)}"
        rows.append([name, *map(_spelt, row), *scores, counted, f"{seconds[name]:.0f}"])
    header = [
        f"{len(ratios)} tables",
        *_headings(ratios),
        "AUROC or R²",
        "Boosting's",
        "Removals",
        "Seconds",
    ]
    return table(header, rows + _summary(ratios))


def _spreads(results: Results) -> pd.Series:
    """Find the range of each table's ratio to boosting, over the seeds of the fit."""
    again = results("real-seeds").pivot(index=SPLIT, columns="fit_seed", values="error")
    first = results("real").set_index(SPLIT)["error"]
    peer = where(results("real-peers"), model="boosting").set_index(SPLIT)["error"]
    errors = again.assign(first=first, peer=peer).dropna().groupby("table").mean()
    ratios = errors.drop(columns="peer").div(errors["peer"], axis=0)
    return ratios.max(axis=1) - ratios.min(axis=1)


def real_seeds(results: Results) -> str:
    spreads = _spreads(results)
    widest = [[name, _spelt(spread, 3)] for name, spread in spreads.nlargest(3).items()]
    header = [f"{len(spreads)} tables", "Highest less lowest ratio"]
    return table(header, [["**Median**", f"**{_spelt(spreads.median(), 3)}**"], *widest])


def last_period(results: Results) -> str:
    found = results("last-period")
    errors = found.pivot_table("error", ["table", "test_domain"], "time_ordered")
    errors = errors.reindex(columns=[False, True]).dropna()
    ratios = errors.iloc[:, 1] / errors.iloc[:, 0]
    rows = [[name, period, _spelt(ratio)] for (name, period), ratio in ratios.items()]
    mean = ["**Geometric mean**", "", f"**{_spelt(_geometric(ratios))}**"]
    return table(["Table", "Last period", "Error with time order over without"], [*rows, mean])


def planted(results: Results) -> pd.DataFrame:
    """Add how far cmbrl's skill is along the way from boosting's to the oracle's."""
    found = results("shortcuts")
    gap = found["oracle"] - found["boosting"]
    return found.assign(way=((found["skill"] - found["boosting"]) / gap).where(gap >= HARMLESS))


def shortcuts(results: Results) -> str:
    found = planted(results)
    cases = found.groupby(["task", "table"], sort=False)

    def cell(rows: pd.DataFrame) -> str:
        if rows.empty or rows["way"].isna().all():
            return "" if rows.empty else "harmless"
        way = rows["way"].mean()
        return f"{way:.0%}" if way >= WAY else f"**{way:.0%}**"

    forms = [form for form in (*FORMS, FOR_EACH_DOMAIN) if form != "none"]
    rows = [[form, *(cell(where(part, form=form)) for _, part in cases)] for form in forms]
    return table(["Form", *(f"{name}, {task}" for (task, name), _ in cases)], rows)


def no_shortcut(results: Results) -> str:
    rows = [
        [
            "with groups" if grouped else "without",
            len(part),
            (part["invariance"] == "differs").sum(),
            part["removed"].count(),
        ]
        for grouped, part in results("no-shortcut").groupby("grouped")
    ]
    return table(["Tables", "Count", "Status `differs`", "With a removal"], rows)


def _image_losses(results: Results) -> pd.DataFrame:
    accuracy = (
        100 * results("small-images").groupby("transformation", sort=False)["accuracy"].mean()
    )
    return pd.DataFrame({"accuracy": accuracy, "lost": accuracy["none"] - accuracy})


def small_images(results: Results) -> str:
    rows = [
        [name, f"{accuracy:.1f}", f"{lost:.1f}"]
        for name, accuracy, lost in _image_losses(results).itertuples()
    ]
    return table(["Shortcut", "Accuracy", "Points lost"], rows)
