"""The blocks on the audit, on adaptation, and on the intervals."""

import numpy as np
import pandas as pd

from benchmarks.new_domain.coverage import LOW_COVERAGE
from benchmarks.pages.real import SPLIT
from benchmarks.pages.tables import NOT_MEASURED, Results, mean, seeds, table
from cmbrl.datasets.celeba import SOUND_SETTINGS

OWN_COLUMNS = [
    "error",
    "without_labels",
    "before_labels",
    "with_labels",
    "adapt_seconds",
    "fit_seconds",
]
PEER_COLUMNS = ["error", "coral", "reweighting", "before_labels", "pooled"]


def _spelt(value: float, spelling: str = "{:.2f}") -> str:
    return NOT_MEASURED if pd.isna(value) else spelling.format(value)


def _columns(found: pd.DataFrame, prefix: str) -> pd.DataFrame:
    own = found.loc[:, found.columns.str.startswith(f"{prefix}: ")]
    return own.rename(columns=lambda name: name.partition(": ")[2])


def digits(results: Results) -> str:
    rows = [
        [colour, f"{count:,}", seeds(part), mean(part, "unadapted"), mean(part, "adapted")]
        for (colour, count), part in results("adapt-digits").groupby(["colour", "rows"], sort=False)
    ]
    return table(
        ["The colour there is", "Unlabelled images", "Seeds", "As trained", "Adapted"], rows
    )


def planted(results: Results) -> str:
    found = results("adapt-planted")
    found = found.assign(gain=found["adapted"] - found["unadapted"])
    rows = [
        [
            form,
            *(f"{part[name].mean():.2f}" for name in ("unadapted", "adapted", "oracle")),
            f"{(part['adapted'] > part['oracle']).sum()} of {len(part)}",
            f"{part['gain'].min():+.3f}",
        ]
        for form, part in found.groupby("form", sort=False)
    ]
    return table(
        ["Form", "As trained", "Adapted", "Oracle", "Above the oracle", "Least gain"], rows
    )


def celeba(results: Results) -> str:
    found = results("adapt-celeba")
    parts = dict(list(found.groupby("setting", sort=False)))
    parts["**Mean of the first five**"] = found[found["setting"].isin(SOUND_SETTINGS)]
    rows = [[name, seeds(p), mean(p, "unadapted"), mean(p, "adapted")] for name, p in parts.items()]
    return table(["Target / spurious", "Seeds", "As trained", "Adapted"], rows)


def real(results: Results) -> str:
    """Divide each way's error on a table by that of the same model as it was trained."""
    own = results("adapt-real").set_index(SPLIT).reindex(columns=OWN_COLUMNS)
    peers = results("adapt-peers").set_index(SPLIT).reindex(own.index, columns=PEER_COLUMNS)
    own, peers = (found.groupby("table").mean() for found in (own, peers))
    ratios = pd.DataFrame(
        {
            "cmbrl, no labels": own["without_labels"] / own["error"],
            "CORAL": peers["coral"] / peers["error"],
            "Reweighting": peers["reweighting"] / peers["error"],
            "cmbrl, 50 labels": own["with_labels"] / own["before_labels"],
            "Pooled refit": peers["pooled"] / peers["before_labels"],
            "cmbrl over the pooled refit": own["with_labels"] / peers["pooled"],
        }
    )
    rows: list[list[object]] = [["Geometric mean", *map(_spelt, np.exp(np.log(ratios).mean()))]]
    rows += [
        [name, *map(_spelt, ratios.agg(how))]
        for name, how in (("Median", "median"), ("Worst", "max"))
    ]
    rows.append(["Tables", *ratios.count()])
    shares = own["adapt_seconds"] / own["fit_seconds"]
    note = (
        f"One adaptation without labels took {shares.median():.0%} of the fit's time on "
        f"the median table, and at most {shares.max():.0%}."
    )
    return f"{table(['Over the tables', *ratios], rows)}\n\n{note}"


def audit(results: Results) -> str:
    found = results("adapt-real")
    counts = pd.DataFrame(
        {name: _columns(found, name).sum() for name in ("planted", "named", "explained", "severe")}
    )
    counts.loc["**All**"] = counts.sum()
    rows = [
        [fault, f"{planted:.0f}", *(f"{count / max(planted, 1):.0%}" for count in rest)]
        for fault, planted, *rest in counts.itertuples()
    ]
    batches = found["batches"].sum()
    alarms = ", ".join(
        f"{count} at one row" if size == "1" else f"{count} at up to {int(size):,} rows"
        for size, count in _columns(found, "alarms").sum().items()
    )
    note = (
        f"Of {batches} batches of held-out rows of a training domain, the number with a severe "
        f"finding was {alarms}. Of the {len(found)} unseen "
        f"domains as they are, {found['alarm_in_new_domain'].sum()} had one."
    )
    header = ["Fault", "Cases", "Column named", "With that cause", "As severe"]
    return f"{table(header, rows)}\n\n{note}"


def forecast(results: Results) -> str:
    covered = _columns(results("adapt-real"), "covered")
    rows = [
        [f"`{name}`", own.count(), _spelt(own.mean(), "{:.0%}")] for name, own in covered.items()
    ]
    return table(["Metric", "Splits", "Covered"], rows)


def coverage(results: Results) -> str:
    """With labels, each draw of them counts as a case, and not their mean."""
    ways = {"MAPIE, split conformal": "mapie_", "cmbrl": "", "cmbrl, 50 labels": "labelled_"}
    columns = [way + name for way in ways.values() for name in ("coverage", "size", "under")]
    found = results("adapt-real").reindex(columns=columns)
    rows = []
    for name, way in ways.items():
        shares = found[f"{way}coverage"].dropna()
        under = found[f"{way}under"].fillna(1.0 * (shares < LOW_COVERAGE)).mean()
        size = (found[f"{way}size"] / found["mapie_size"]).median()
        figures = (_spelt(share, "{:.1%}") for share in (shares.mean(), under, shares.min()))
        rows.append([name, len(shares), *figures, _spelt(size)])
    header = ["Mean coverage", "Domains under 80%", "Worst", "Median size over MAPIE's"]
    return table(["90% asked of", "Splits", *header], rows)


def intervals(results: Results) -> str:
    found = results("intervals").drop(columns="seed").groupby(["task", "design"], sort=False).mean()
    rows = [
        [design, own.count(), *(f"{own.agg(how):.1%}" for how in ("min", "mean", "max"))]
        for design, part in found.groupby("design", sort=False)
        for own in [pd.Series(part.to_numpy().ravel())]
    ]
    return table(["Scored on", "Intervals", "Least coverage", "Mean", "Most"], rows)
