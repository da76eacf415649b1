"""A sweep's page: methods by domains with intervals, and which differences are real."""

from pathlib import Path

from cmbrl.evaluation.comparison import Unseen, compare
from cmbrl.flows.sweep.results import Summary
from cmbrl.report.templates import Axis, render
from cmbrl.report.wording import ABOUT, REFERENCES, against, comparison
from cmbrl.storage.parts import load_parts
from cmbrl.storage.records import Json

REFERENCE = "+"
"""Starts a reference's key, since `linear` and `boosting` may be methods too."""


def render_sweep(summary: Summary, out: Path, source: str) -> str:
    results = _results(summary, out)
    of_classes = "accuracy" in summary.results
    error = "brier" if of_classes else "rmse"
    names = [summary.metric, *(("auroc", "brier") if of_classes else ("mae", "rmse"))]
    names = [name for name in names if name in ABOUT]  # The worst group has no interval here.
    tables = {name: compare(results, name) for name in dict.fromkeys(names)} if results else {}
    lead = "No cell has finished."
    if tables:
        found, first = tables[error]["differences"], next(iter(results))
        outcomes = {
            REFERENCES[name[1:]] if name.startswith(REFERENCE) else name: comparison(
                own["here"], error
            )
            for name, own in found.items()
        }
        lead = f"By its {ABOUT[error].title} in these domains, {first} is {against(outcomes)}."
        lead = lead if outcomes else f"There is nothing to compare {first} with."
    adapted = summary.adapted
    return render(
        "sweep.html",
        source=source,
        lead=lead,
        remarks=summary.remarks,
        caption=f"Seeds: {summary.seeds}. {summary.choice}",
        domains=summary.domains,
        tables=tables,
        axes={name: _axis(table, name) for name, table in tables.items()},
        selected=None if summary.metric in ABOUT else summary.spelt(),
        selected_caption=summary.caption,
        adapted=adapted and adapted.spelt(),
        adapted_caption=adapted and adapted.caption,
    )


def _results(summary: Summary, out: Path) -> dict[str, dict[str, dict[int, Unseen]]]:
    """Read the outputs of the cells that were chosen, and of their references."""
    methods: dict[str, dict[str, dict[int, Unseen]]] = {}
    for row in summary.results.loc[summary.chosen].to_dict("records"):
        stored = load_parts((out / row["model"]).parent, "unseen", ())
        own = {row["method"]: stored["output"]}
        own |= {
            REFERENCE + n: v for n, v in stored["references"].items() if n not in summary.methods
        }
        for name, output in own.items():
            runs = methods.setdefault(name, {}).setdefault(row["test_domain"], {})
            threshold = None if name.startswith(REFERENCE) else stored.get("threshold")
            rows = stored["y"], stored["group"], stored["unit"], stored.get("weight")
            runs.setdefault(row["seed"], Unseen(output, *rows, threshold))
    return {name: methods[name] for name in [*summary.methods, *methods] if name in methods}


def _axis(table: Json, metric: str) -> Axis:
    lines = [line for own in table["scores"].values() for line in own["per_domain"].values()]
    return Axis.around(end for line in lines for end in line["intervals"][metric] or [line[metric]])
