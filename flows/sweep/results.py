"""results.csv, and its summary in the layout of the paper's Table 3."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import pandas as pd

from cmbrl.errors import listing
from cmbrl.flows.options import METRICS, SELECTIONS
from cmbrl.flows.sweep.cell import Cell
from cmbrl.report.concerns import FEW_ROWS
from cmbrl.report.run_verdict import run_verdict
from cmbrl.report.verdicts import commonest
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
        "rows": metrics["test"]["rows"],
        "verdict": run_verdict(metrics).colour,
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
    if metrics["data"].get("classes"):
        found["majority_accuracy"] = commonest(metrics["data"], "test")[1]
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
        self.domains = list(results["test_domain"].unique())
        place = ["method", "seed", "test_domain"]
        criterion = f"{'inner' if select_on == 'domains' else 'validation'}_{self.metric}"
        finished = results[results["status"] == "ok"].reindex(
            columns=[*place, prefix + self.metric, criterion]
        )
        chosen = finished.astype({criterion: float}).sort_values(
            criterion, ascending=not about.higher_is_better, kind="stable"
        )
        chosen = chosen.drop_duplicates(place)
        self.cells = results.loc[chosen.index].sort_index()
        """The rows of the cells that were chosen."""
        scores = chosen.set_index(place)[prefix + self.metric].astype(float)
        table = scores.unstack().reindex(columns=self.domains)
        # A seed that lacks a domain has no average.
        table.insert(len(self.domains), "Average", table.mean(axis=1, skipna=False), True)
        by_method = (table * self.factor).groupby("method")
        self.mean = by_method.mean()
        self.methods = list(dict.fromkeys([*self.ranked().index, *sorted(results["method"])]))
        """The best first."""
        self.mean, self.std = self.mean.reindex(self.methods), by_method.std().reindex(self.methods)

    def ranked(self, metric: str | None = None, without: Sequence[str] = ()) -> pd.Series:
        """Rank the methods by their mean over the domains that all have a score for, best first.

        The metric is the selected one unless another is named. `without` leaves those domains out.
        """
        about = METRICS[metric := metric or self.metric]
        cells = self.cells.reindex(columns=["method", "test_domain", self.prefix + metric])
        scores = cells.set_index(["method", "test_domain"]).iloc[:, 0].astype(float)
        table = scores.groupby(["method", "test_domain"]).mean().unstack()
        shared = table.drop(columns=list(without)).dropna(how="all").dropna(axis=1)
        means = shared.mean(axis=1).dropna() * (100 if about.percent else 1)
        return means.sort_values(ascending=not about.higher_is_better, kind="stable")

    @cached_property
    def rows(self) -> dict[str, int]:
        """Of each domain that has a finished cell."""
        found = self.cells.reindex(columns=["test_domain", "rows"]).dropna()
        return dict(zip(found["test_domain"], map(int, found["rows"]), strict=True))

    def _of(self, prefix: str) -> "Summary | None":
        if prefix + self.metric not in self.results or self.prefix:
            return None
        return Summary(self.results, self.grid, self.metric, self.select_on, prefix)

    @cached_property
    def adapted(self) -> "Summary | None":
        return self._of("adapted_")

    @property
    def choice(self) -> str:
        return f"{', '.join(self.grid)}: chosen {SELECTIONS[self.select_on]}." * bool(self.grid)

    @cached_property
    def remarks(self) -> list[str]:
        """Say what would make the table mislead."""
        found = [f"Failed cells, which are left out: {self.failed}."] * bool(self.failed)
        if "worst_group" in self.metric and self.mean.isna().any(axis=None):
            found.append("A domain in which the nuisance is not known has no worst group.")
        return [*found, *self._of_majority(), *self._of_small_domains()]

    def _of_majority(self) -> Iterator[str]:
        if not (majority := self._of("majority_")):
            return
        usual, best = majority.mean.max(), self.mean.max()
        if usual.iloc[-1] > best.iloc[-1] - NEAR_MAJORITY:
            yield (
                f"Always answering a domain's commonest class scores {usual.iloc[-1]:.1f}% on "
                "average, so accuracy says little here. Use --select auroc or --select brier."
            )
        elif beaten := list(usual.index[:-1][(usual >= best).to_numpy()[:-1]]):
            yield f"In {listing(beaten)}, no method beats always answering the commonest class."

    def _of_small_domains(self) -> Iterator[str]:
        few = min(FEW_ROWS, sum(self.rows.values()) / max(len(self.rows), 1) / 2)
        if not (small := [name for name, rows in self.rows.items() if rows < few]):
            return
        most = max(self.rows[name] for name in small)
        ranked, rest = self.ranked(), self.ranked(without=small)
        size = f"has only {most}" if len(small) == 1 else f"have at most {most}"
        text = f"{listing(small)} {size} rows, and the average counts each domain alike."
        if len(ranked) and len(rest):
            best, figure = rest.index[0], self.format_score(rest.iloc[0])
            still = "still " * (best == ranked.index[0])
            found = f"{best} is {still}best, with" if len(rest) > 1 else "the average is"
            text += f" In the other domains, {found} {figure}."
        yield text

    @property
    def caption(self) -> str:
        seeds = f"mean ± standard deviation of {self.seeds} seeds" if self.seeds > 1 else "one seed"
        if self.prefix:
            return (
                f"{self.unit} after adapting, {seeds}. These models saw other rows of the unseen "
                "domain, so the figures cannot be compared with unadapted ones."
            )
        return f"{self.unit} on the unseen domain, {seeds}. {self.choice}".strip()

    def format_score(self, value: float) -> str:
        return f"{value:.1f}%" if self.factor == 100 else f"{value:.3f}"

    def formatted(self) -> pd.DataFrame:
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
