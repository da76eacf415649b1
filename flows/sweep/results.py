"""results.csv, and its summary in the layout of the paper's Table 3."""

from collections.abc import Sequence

import pandas as pd

from cmbrl.flows.sweep.cell import Cell
from cmbrl.flows.sweep.metrics import METRICS, SELECTIONS
from cmbrl.storage.records import Json

NEAR_MAJORITY = 2
"""Points of accuracy."""


def named_scores(scores: Json | None, prefix: str = "") -> Json:
    return {prefix + name: scores[name] for name in METRICS if scores and name in scores}


def result_row(cell: Cell, error: str, run_id: str | None) -> Json:
    params = cell.params
    row = {"method": params.method, "test_domain": params.data.test_domain, "seed": params.seed}
    row |= {**cell.grid, "status": "failed" if error else "ok", "error": error}
    if error:
        return row | {"mlflow_run_id": run_id}
    result = cell.result()
    metrics = result["metrics"]
    row |= named_scores(metrics["test"]) | named_scores(metrics["validation"], "validation_")
    return row | {
        "seconds": round(result["seconds"], 3),
        "mlflow_run_id": run_id,
        "invariance": metrics["invariance"]["status"],
        "blanket_size": metrics["blanket"]["size"],
        "model": f"cells/{cell.folder.name}/model",
        **_further_scores(metrics),
    }


def _further_scores(metrics: Json) -> Json:
    """List the unseen domain's other metrics, their intervals, and the other models' metrics."""
    test, found = metrics["test"], {}
    for name, ends in test["intervals"].items():
        found[name] = test[name]
        found |= dict(zip((f"{name}_low", f"{name}_high"), ends or (None, None), strict=True))
    if counts := metrics["data"].get("class_counts"):
        found["majority_accuracy"] = max(counts["test"]) / test["rows"]
    others = metrics.get("references", {}) | {"adapted": metrics.get("adapted")}
    for name, own in others.items():
        found |= named_scores(own and own["test"], f"{name}_")
    return found


def inner_scores(cell: Cell) -> Json:
    """Average the inner cells' scores on the domains that they left out, once all are done."""
    if not cell.inner or not all(inner.folder.exists() for inner in cell.inner):
        return {}
    found = [named_scores(inner.result()["metrics"]["test"], "inner_") for inner in cell.inner]
    return dict(pd.DataFrame(found, dtype=float).mean())


def results_table(rows: Sequence[Json]) -> pd.DataFrame:
    fullest = max(rows, key=len)
    columns = dict.fromkeys([*fullest, "seconds", *(key for row in rows for key in row)])
    return pd.DataFrame(rows, columns=list(columns), dtype=object)


class Summary:
    """For each method, unseen domain and seed, the score of the cell that training chooses."""

    def __init__(
        self,
        results: pd.DataFrame,
        grid: Sequence[str],
        metric: str | None = None,
        select_on: str = "validation",
        prefix: str = "",
    ) -> None:
        """With a `prefix`, the cells are chosen alike and the scores are those of that name."""
        self.results, self.prefix = results, prefix
        self.metric = metric or ("accuracy" if "accuracy" in results else "r2")
        about, self.select_on = METRICS[self.metric], select_on
        self.unit, self.factor = about.title, 100 if about.percent else 1
        self.grid, self.seeds = list(grid), results["seed"].nunique()
        self.failed = int((results["status"] != "ok").sum())
        self.methods, self.domains = (list(results[k].unique()) for k in ("method", "test_domain"))
        place = ["method", "seed", "test_domain"]
        criterion = f"{'inner' if select_on == 'domains' else 'validation'}_{self.metric}"
        finished = results[results["status"] == "ok"].reindex(
            columns=[*place, prefix + self.metric, criterion]
        )
        chosen = finished.astype({criterion: float}).sort_values(
            criterion, ascending=not about.higher_is_better, kind="stable"
        )
        self.chosen = chosen.drop_duplicates(place).index
        scores = chosen.loc[self.chosen].set_index(place)[prefix + self.metric].astype(float)
        table = scores.unstack().reindex(columns=self.domains)
        # A seed that lacks a domain has no average.
        table.insert(len(self.domains), "Average", table.mean(axis=1, skipna=False), True)
        by_method = (table * self.factor).groupby("method")
        self.mean, self.std = (
            part.reindex(self.methods) for part in (by_method.mean(), by_method.std())
        )

    def _of(self, prefix: str) -> "Summary | None":
        if prefix + self.metric not in self.results or self.prefix:
            return None
        return Summary(self.results, self.grid, self.metric, self.select_on, prefix)

    @property
    def adapted(self) -> "Summary | None":
        return self._of("adapted_")

    @property
    def choice(self) -> str:
        return f"{', '.join(self.grid)}: chosen {SELECTIONS[self.select_on]}." * bool(self.grid)

    @property
    def remarks(self) -> list[str]:
        """Say what would make the table mislead."""
        found = [f"Failed cells, which are left out: {self.failed}."] * bool(self.failed)
        if "worst_group" in self.metric and self.mean.isna().any(axis=None):
            found.append("A domain in which the nuisance is not known has no worst group.")
        if majority := self._of("majority_"):
            usual, best = (own.mean.iloc[:, -1].max() for own in (majority, self))
            if usual > best - NEAR_MAJORITY:
                found.append(
                    f"Always answering a domain's commonest class scores {usual:.1f}%, so accuracy "
                    "says little here. Use --select auroc or --select brier."
                )
        return found

    @property
    def caption(self) -> str:
        seeds = f"mean ± standard deviation of {self.seeds} seeds" if self.seeds > 1 else "one seed"
        if self.prefix:
            return (
                f"{self.unit} after adapting, {seeds}. These models saw other rows of the unseen "
                "domain, so the figures cannot be compared with unadapted ones."
            )
        parts = f"{self.unit} on the unseen domain, {seeds}.", self.choice, *self.remarks
        return " ".join(filter(None, parts))

    def spelt(self) -> pd.DataFrame:
        digits = 1 if self.factor == 100 else 3
        rows = [
            [spelt_mean(*pair, digits) for pair in zip(means, spreads, strict=True)]
            for means, spreads in zip(self.mean.to_numpy(), self.std.to_numpy(), strict=True)
        ]
        table = pd.DataFrame(rows, columns=[*self.domains, "Average"])
        table.insert(0, "Method", self.methods, True)
        return table


def spelt_mean(mean: float, spread: float, digits: int) -> str:
    if pd.isna(mean):
        return "n/a"
    return f"{mean:.{digits}f}" + ("" if pd.isna(spread) else f" ± {spread:.{digits}f}")
