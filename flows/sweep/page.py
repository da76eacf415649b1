"""A sweep's page: the best method, each one's scores with intervals, and links to the cells."""

import re

from cmbrl.flows.sweep.ranking import REFERENCE, Ranking
from cmbrl.report.templates import Axis, render
from cmbrl.report.wording import reference_title
from cmbrl.storage.records import Json


def render_sweep(ranking: Ranking, source: str) -> str:
    summary = ranking.summary
    cells: dict[tuple[str, str], list[Json]] = {}
    for row in summary.cells.sort_values("seed").to_dict("records"):
        report = row["model"].removesuffix("model") + "report.html"
        cells.setdefault((row["test_domain"], row["method"]), []).append(row | {"report": report})
    return render(
        "sweep.html",
        source=source,
        ranking=ranking,
        summary=summary,
        cells=cells,
        axes={name: _axis(table, name) for name, table in ranking.tables.items()},
        is_reference=lambda name: name.startswith(REFERENCE),
        named=_named,
    )


def without_links(page: bytes) -> bytes:
    """A copy outside the sweep's folder has no cells beside it."""
    return re.sub(rb' href="cells/\w+/report.html"', b"", page)


def _named(method: str, metric: str) -> str:
    name = method.removeprefix(REFERENCE)
    return method if name == method else f"{reference_title(name, metric)} (reference)"


def _axis(table: Json, metric: str) -> Axis:
    lines = [line for own in table["scores"].values() for line in own["per_domain"].values()]
    return Axis.of(lines, metric)
