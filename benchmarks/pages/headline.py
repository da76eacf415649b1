"""The README's figures, each in a line."""

import pandas as pd

from benchmarks.pages.paper import digits_by
from benchmarks.pages.real import WAY, error_ratios, planted
from benchmarks.pages.tables import NOT_MEASURED, Results, where


def _figure(value: float, style: str) -> str:
    return NOT_MEASURED if pd.isna(value) else format(value, style)


def headline(results: Results) -> str:
    def accuracy(method: str) -> str:
        rows = where(digits_by(results, "training"), method=method)
        return _figure(rows["accuracy"].mean(), ".1%")

    def mcc(method: str) -> str:
        return _figure(results.average("figure3", "mcc", data="strong", method=method), ".2f")

    def coverage(column: str) -> str:
        return _figure(results.average("adapt-real", column), ".0%")

    ways, clean = planted(results)["way"].dropna(), results("no-shortcut")["removed"]
    ratios = error_ratios(results)["boosting"].dropna()
    lines = [
        f"[Colored MNIST](docs/results.md#table-1-colored-mnist), where 75% is the most: "
        f"**{accuracy('cmbrl')}** in the unseen domain. `cmbrl-paper` has "
        f"{accuracy('cmbrl-paper')}, and a plain network {accuracy('erm')}.",
        "[Shortcuts planted in tables](docs/defaults.md#planted-shortcuts): for "
        f"**{(ways >= WAY).sum()} of {len(ways)}**, at least {WAY:.0%} of the harm is undone. "
        f"Something is removed from {clean.count()} of {len(clean)} tables that have none.",
        f"[Real tables](docs/defaults.md#real-tables), untuned: the median error is "
        f"**{_figure(ratios.median(), '.2f')}** of gradient boosting's, and lower on "
        f"{(ratios < 1).sum()} of {len(ratios)}.",
        f"[Latents](docs/results.md#figure-3-identifiability) of a simulated model correlate "
        f"**{mcc('cmbrl')}** with the true ones, and FastICA's {mcc('fastica')}.",
        f"[90% intervals and sets](docs/uncertainty.md#measured) cover **{coverage('coverage')}** "
        f"in an unseen domain, and split conformal ones {coverage('mapie_coverage')}.",
    ]
    bullets = "\n".join(f"- {line}" for line in lines)
    command = "`python -m benchmarks readme` measures these, on [data that you fetch]"
    return f"{bullets}\n\n{command}(docs/datasets.md#the-benchmarks-folder)."
