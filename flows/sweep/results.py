"""results.csv, its summary in the layout of the paper's Table 3, and which method is best."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from cmbrl.errors import listing
from cmbrl.evaluation.comparison import Results, compare
from cmbrl.evaluation.scores import Predictions
from cmbrl.flows.options import METRICS, SELECTIONS
from cmbrl.flows.sweep.cell import Cell
from cmbrl.report.run_verdict import run_verdict
from cmbrl.report.verdicts import FEW_ROWS, commonest
from cmbrl.report.wording import METRIC_INFO, REFERENCES, comparison, format_ends, format_metric
from cmbrl.storage.parts import load_parts
from cmbrl.storage.records import Json

NEAR_MAJORITY = 2
"""Points of accuracy."""
REFERENCE = "+"
"""Starts a reference's key, since `linear` and `boosting` may be methods too."""


def named_scores(scores: Json | None, prefix: str = "") -> Json:
    return {prefix + name: scores[name] for name in METRICS if scores and name in scores}


def result_row(cell: Cell, error: str, run_id: str | None) -> Json:
    params = cell.params
    row: Json = {"method": params.method, "test_domain": params.data.test_domain}
    row |= {"seed": params.seed, **cell.grid, "status": "failed" if error else "ok", "error": error}
    if not cell.folder.exists():
        return row | {"mlflow_run_id": run_id}
    result = cell.result()
    metrics, test = result["metrics"], result["metrics"]["test"]
    row |= named_scores(test) | named_scores(metrics["validation"], "validation_")
    row |= inner_scores(cell) | {
        "seconds": round(result["seconds"], 3),
        "mlflow_run_id": run_id,
        "rows": test["rows"],
        "verdict": run_verdict(metrics).colour,
        "invariance": metrics["invariance"]["status"],
        "blanket_size": metrics["blanket"]["size"],
        "model": cell.model,
    }
    for name, ends in test["intervals"].items():
        row[name] = test[name]
        row[f"{name}_low"], row[f"{name}_high"] = ends or (None, None)
    if metrics["data"].get("classes"):
        row["majority_accuracy"] = commonest(metrics["data"], "test")[1]
    others = metrics.get("references", {}) | {"adapted": metrics.get("adapted")}
    for name, own in others.items():
        row |= named_scores(own and own["test"], f"{name}_")
    return row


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
        finished = results[results["status"] == "ok"]
        chosen = (
            finished.reindex(columns=[*place, prefix + self.metric, criterion])
            .astype({criterion: float})
            .sort_values(criterion, ascending=not about.higher_is_better, kind="stable")
            .drop_duplicates(place)
        )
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


class Ranking:
    """The best method, whether its lead is real, and what to beware of."""

    def __init__(self, summary: Summary, out: Path) -> None:
        self.summary, self.out = summary, out

    @cached_property
    def tables(self) -> dict[str, Json]:
        """Compare by the selected metric, if it has intervals, and then by the usual ones."""
        results, of_classes = self._results(), "accuracy" in self.summary.results
        names = [self.summary.metric, *(("auroc", "brier") if of_classes else ("mae", "rmse"))]
        best = {name: next(iter(self.summary.ranked(name).index), None) for name in names}
        return {
            name: compare(results, name, METRIC_INFO[name].higher_is_better, best[name])
            for name in dict.fromkeys(names)
            if results and name in METRIC_INFO
        }

    def _results(self) -> Results:
        """Read the outputs of the cells that were chosen, and of their references."""
        methods: dict[str, dict[str, dict[int, Predictions]]] = {}
        for row in self.summary.cells.to_dict("records"):
            stored = load_parts((self.out / row["model"]).parent, "unseen", ())
            references, cell = stored.pop("references"), Predictions(**stored)
            found = {row["method"]: cell}
            for name, output in references.items():
                if name not in self.summary.methods:
                    found[REFERENCE + name] = replace(cell, output=output, fixed=name == "constant")
            for name, own in found.items():
                runs = methods.setdefault(name, {}).setdefault(row["test_domain"], {})
                runs.setdefault(row["seed"], own)
        return methods

    @property
    def headline(self) -> str:
        summary, ranked = self.summary, self.summary.ranked()
        if summary.cells.empty:
            return "No cell has finished."
        if ranked.empty:
            return f"No domain has every method's {self._title}, so none is named the best."
        figure = summary.format_score(ranked.iloc[0])
        if len(ranked) == 1:
            return f"{ranked.index[0]} is the only method. Its mean {self._title} is {figure}."
        if len(tied := list(ranked.index[ranked == ranked.iloc[0]])) > 1:
            return f"By mean {self._title}, {' and '.join(tied)} tie at {figure}."
        return f"By mean {self._title}, {ranked.index[0]} is best, with {figure}."

    @property
    def _title(self) -> str:
        title = METRICS[self.summary.metric].title.removesuffix(" (%)")
        is_name = title.isupper() or title.startswith("Brier")
        return title if is_name else title[0].lower() + title[1:]

    @property
    def lead(self) -> str:
        """Say whether the best method's lead over the next is real."""
        ranked, metric = self.summary.ranked(), self.summary.metric
        if len(ranked) < 2 or ranked.iloc[0] == ranked.iloc[1]:
            return ""
        second = ranked.index[1]
        if not (found := self.tables.get(metric, {}).get("differences", {}).get(second)):
            return f"{second} is next. There is no interval here, so the lead may be chance."
        sign = 1 if METRIC_INFO[metric].higher_is_better else -1
        if sign * found["here"][metric] < 0:
            return f"On the seeds that both have, {second} is ahead, so the lead may be chance."
        ends = sorted(sign * end for end in found["here"]["intervals"][metric] or [])
        interval = f" (95% interval {format_ends(ends, metric, signed=True)})" * bool(ends)
        size = format_metric(sign * found["here"][metric], metric, signed=True).lstrip("+")
        points, count = " points" * METRIC_INFO[metric].percent, len(self.tables[metric]["domains"])
        here, anywhere = (comparison(found[k], metric) == "better" for k in ("here", "anywhere"))
        lead = f"Its lead over the next, {second}, is {size}{points}{interval}."
        lead += f" It is ahead in {found['wins']} of {count} domain{'s' * (count > 1)}."
        lead += f" In these domains the lead {'is real' if here else 'may be chance'}."
        if here and anywhere:
            return f"{lead} At a new site, expect it to lead too, on average."
        return f"{lead} At a new site, either may be the better."

    @property
    def remarks(self) -> list[str]:
        """Add to the summary's where another metric or a reference disagrees."""
        found, metric = list(self.summary.remarks), self.summary.metric
        if (ranked := self.summary.ranked()).empty:
            return found
        for name, table in self.tables.items():
            if name != metric and table["best"] not in (None, ranked.index[0]):
                found.append(f"By {METRIC_INFO[name].title}, {table['best']} is best.")
        differences = self.tables.get(metric, {}).get("differences", {})
        for name, title in REFERENCES.items():
            own = differences.get(REFERENCE + name)
            is_remarked = name == "constant" and metric == "accuracy"  # By the summary.
            if own and comparison(own["here"], metric) == "worse" and not is_remarked:
                found.append(f"A reference, {title}, is clearly better.")
        return found

    @property
    def lines(self) -> list[str]:
        return list(filter(None, [self.headline, self.lead, *self.remarks]))
