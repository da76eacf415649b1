"""A sweep's summary as text, Markdown, LaTeX, a plot and a page. Domains' names stay text."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from pandas.io.formats.style import Styler
from tabulate import tabulate

from cmbrl.flows.sharing import markdown_text, one_line
from cmbrl.flows.sweep.results import REFERENCE, Ranking, Summary
from cmbrl.report.figures import png
from cmbrl.report.templates import Axis, render
from cmbrl.report.wording import reference_title
from cmbrl.storage.records import Json


def as_text(summary: Summary, lead: Sequence[str] = ()) -> str:
    table = summary.formatted()
    names = [one_line(name) for name in table.columns]
    text = f"{summary.caption}\n\n{tabulate(table.to_numpy(), names, disable_numparse=True)}"
    text = "\n\n".join([text, *filter(None, ["\n".join(map(one_line, lead))])])
    return f"{text}\n\n{as_text(adapted)}" if (adapted := summary.adapted) else text


def as_markdown(summary: Summary, lead: Sequence[str] = ()) -> str:
    table = summary.formatted()
    names = [markdown_text(name) for name in table.columns]
    body = tabulate(table.to_numpy(), names, "github", disable_numparse=True)
    text = "\n\n".join([*map(markdown_text, [*lead, summary.caption]), body]) + "\n"
    return f"{text}\n{as_markdown(adapted)}" if (adapted := summary.adapted) else text


def as_latex(summary: Summary) -> str:
    """It needs the package booktabs."""
    styler = Styler(summary.formatted().rename(columns=one_line), escape="latex").hide()
    styler.format_index(escape="latex", axis="columns")
    # The remarks name domains, so the caption is escaped as an entry of the table is.
    words = one_line(" ".join([summary.caption, *summary.remarks]))
    entry = Styler(pd.DataFrame([words]), escape="latex").hide().hide(axis="columns")
    caption = entry.to_string().strip()
    text: str = styler.to_latex(caption=caption, hrules=True)
    return text.replace("±", r"$\pm$").replace("R²", "$R^2$")


@rc_context({"text.parse_math": False})
def as_plot(summary: Summary) -> bytes:
    methods, names = summary.methods, [*summary.domains, "Average"]
    width = min(max(len(names) * (0.6 + 0.14 * len(methods)) + 2.5, 6), 40)
    figure = Figure((width, 3.8), layout="constrained")
    axes = figure.subplots()
    colours = colormaps["tab10" if len(methods) <= 10 else "tab20"]
    for i, method in enumerate(methods):
        places = np.arange(len(names)) + 0.7 * ((i + 0.5) / len(methods) - 0.5)
        mean, spread = summary.mean.iloc[i], summary.std.iloc[i].fillna(0)
        axes.errorbar(places, mean, spread, fmt="o", color=colours(i), label=method, capsize=2)
    axes.set_xticks(range(len(names)), [one_line(name)[:20] for name in names])
    axes.set_xticks(np.arange(len(names) + 1) - 0.5, minor=True)
    axes.grid(axis="x", which="minor", color="0.9")
    axes.tick_params(axis="x", which="both", length=0, labelrotation=45 * (len(names) > 6))
    axes.set(xlabel="unseen domain", ylabel=summary.unit)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    with warnings.catch_warnings(action="ignore"):  # A name may have letters that the font lacks.
        return png(figure)


def as_page(ranking: Ranking, source: str) -> str:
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


def _named(method: str, metric: str) -> str:
    name = method.removeprefix(REFERENCE)
    return method if name == method else f"{reference_title(name, metric)} (reference)"


def _axis(table: Json, metric: str) -> Axis:
    lines = [line for own in table["scores"].values() for line in own["per_domain"].values()]
    return Axis.of(lines, metric)


def write_summary(ranking: Ranking, folder: Path, source: str) -> None:
    """Write the sweep's page, tables and plot into a folder."""
    summary = ranking.summary
    (folder / "report.html").write_text(as_page(ranking, source), "utf-8")
    (folder / "table.md").write_text(as_markdown(summary, ranking.lines), "utf-8")
    (folder / "table.tex").write_text(as_latex(summary), "utf-8")
    (folder / "results.png").write_bytes(as_plot(summary))
