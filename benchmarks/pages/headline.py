"""The README's figures, each in a line."""

import pandas as pd

from benchmarks.nuisance.faces import SMILING
from benchmarks.pages.paper import digits_by
from benchmarks.pages.real import WAY, error_ratios, planted
from benchmarks.pages.tables import NOT_MEASURED, Results, where


def _figure(value: float, style: str) -> str:
    return NOT_MEASURED if pd.isna(value) else format(value, style)


def headline(results: Results) -> str:
    def accuracy(method: str) -> str:
        rows = where(digits_by(results, "training"), method=method)
        return _figure(rows["accuracy"].mean(), ".1%")

    def worst(method: str) -> str:
        rows = {"data": SMILING, "method": method}
        return _figure(results.average("natural-photographs", "worst", **rows), ".0%")

    def coverage(column: str) -> str:
        return _figure(results.average("adapt-real", column), ".0%")

    ways, clean = planted(results)["way"].dropna(), results("no-shortcut")["removed"]
    ratios = error_ratios(results)["boosting"].dropna()
    lines = [
        "[Colored MNIST](docs/results.md#table-1-colored-mnist), where the paper reports 74.1%: "
        f"**{accuracy('cmbrl')}** in the unseen domain. The paper's own method has "
        f"{accuracy('cmbrl-paper')} here, and a plain network {accuracy('erm')}.",
        "[Smiling faces](docs/benchmarks.md#natural-shortcuts): naming the shortcut lifts the "
        f"worst group from {worst('nothing named')} to **{worst('by words')}**.",
        "[Shortcuts planted in tables](docs/benchmarks.md#planted-shortcuts): for "
        f"**{(ways >= WAY).sum()} of {len(ways)}**, at least {WAY:.0%} of the harm is undone. "
        f"Something is removed from {clean.count()} of {len(clean)} tables that have none.",
        f"[Real tables](docs/benchmarks.md#real-tables), untuned: the median error is "
        f"**{_figure(ratios.median(), '.2f')}** of gradient boosting's, and lower on "
        f"{(ratios < 1).sum()} of {len(ratios)}.",
        "[90% intervals and sets](docs/benchmarks.md#uncertainty) cover "
        f"**{coverage('coverage')}** in an unseen domain, and split conformal ones "
        f"{coverage('mapie_coverage')}.",
    ]
    bullets = "\n".join(f"- {line}" for line in lines)
    command = "`python -m benchmarks readme` measures these, on [data that you fetch]"
    return f"{bullets}\n\n{command}(docs/datasets.md#the-benchmarks-folder)."
