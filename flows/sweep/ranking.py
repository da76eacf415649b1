"""Answer "which method?" for a sweep: the best, whether its lead is real, and what to beware of."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from cmbrl.evaluation.comparison import DomainOutputs, Results, compare
from cmbrl.flows.options import METRICS
from cmbrl.flows.sweep.results import Summary
from cmbrl.report.wording import METRIC_INFO, REFERENCES, comparison, format_ends, format_metric
from cmbrl.storage.parts import load_parts
from cmbrl.storage.records import Json

REFERENCE = "+"
"""Starts a reference's key, since `linear` and `boosting` may be methods too."""


class Ranking:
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
        methods: dict[str, dict[str, dict[int, DomainOutputs]]] = {}
        for row in self.summary.cells.to_dict("records"):
            stored = load_parts((self.out / row["model"]).parent, "unseen", ())
            rows = stored["y"], stored["group"], stored["unit"], stored["weight"]
            found = {row["method"]: DomainOutputs(stored["output"], *rows, stored["threshold"])}
            for name, output in stored["references"].items():
                if name not in self.summary.methods:
                    own = DomainOutputs(output, *rows, stored["threshold"], name == "constant")
                    found[REFERENCE + name] = own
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
        return (
            title if title.isupper() or title.startswith("Brier") else title[0].lower() + title[1:]
        )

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
        return " ".join(
            [
                f"Its lead over the next, {second}, is {size}{points}{interval}. It is ahead in "
                f"{found['wins']} of {count} domain{'s' * (count > 1)}.",
                f"In these domains the lead {'is real' if here else 'may be chance'}.",
                "At a new site, expect it to lead too, on average."
                if here and anywhere
                else "At a new site, either may be the better.",
            ]
        )

    @property
    def remarks(self) -> list[str]:
        return [*self.summary.remarks, *self._other_views()]

    def _other_views(self) -> Iterator[str]:
        if (ranked := self.summary.ranked()).empty:
            return
        best, metric = ranked.index[0], self.summary.metric
        for name, found in self.tables.items():
            if name != metric and found["best"] not in (None, best):
                yield f"By {METRIC_INFO[name].title}, {found['best']} is best."
        differences = self.tables.get(metric, {}).get("differences", {})
        for name, title in REFERENCES.items():
            own = differences.get(REFERENCE + name)
            is_remarked = name == "constant" and metric == "accuracy"  # By the summary.
            if own and comparison(own["here"], metric) == "worse" and not is_remarked:
                yield f"A reference, {title}, is clearly better."

    @property
    def lines(self) -> list[str]:
        return list(filter(None, [self.headline, self.lead, *self.remarks]))
