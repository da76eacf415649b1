"""The blocks of docs/defaults.md and docs/learners.md."""

import numpy as np

from benchmarks.own_data.learners import REFERENCE
from benchmarks.pages.tables import Results, mean, seeds, table, target, targets, where
from benchmarks.paper.table3 import DINOV2

METRICS = {"heart": ("accuracy", 1, 100), "bike-hour": ("r2", 3, 1)}


def digits(results: Results) -> str:
    rows = [
        [
            setting,
            f"`{method}`",
            seeds(part),
            *(mean(part, k) for k in ("validation_accuracy", "accuracy")),
        ]
        for (setting, method), part in results("digits").groupby(["setting", "method"], sort=False)
    ]
    return table(["Digits", "Method", "Seeds", "In distribution", "Unseen"], rows)


def tables(results: Results) -> str:
    rows = [
        [
            name,
            METRICS[name][0],
            seeds(part),
            *(mean(where(part, method=m), *METRICS[name]) for m in ("cmbrl", "erm", "reference")),
        ]
        for name, part in results("tables").groupby("table", sort=False)
    ]
    return table(["Table", "Metric", "Seeds", "`cmbrl`", "`erm`", "scikit-learn"], rows)


def learners(results: Results) -> str:
    found = (
        results("learners").groupby(["table", "learner"], sort=False)[["error", "seconds"]].mean()
    )
    errors, seconds = (found[column].unstack(sort=False) for column in found)
    ratios = errors.div(errors.reindex(columns=[REFERENCE])[REFERENCE], axis=0).dropna(axis=1)
    rows = [
        [
            name,
            f"{np.exp(np.log(ratio).mean()):.2f}",
            f"{ratio.median():.2f}",
            f"{ratio.max():.2f}",
            "" if name == REFERENCE else f"{(ratio < 1).sum()} of {len(ratio)}",
            f"{seconds[name].median():.1f}",
            f"{seconds[name].max():.1f}",
        ]
        for name, ratio in ratios.items()
    ]
    header = [
        "Learner",
        "Error, geometric mean",
        "Median",
        "Worst",
        "Ahead on",
        "Median seconds",
        "Most",
    ]
    return table(header, rows)


def text(results: Results) -> str:
    methods = ("cmbrl", "words alone", "tf-idf", "vectors")
    rows = [
        [
            name,
            part["test_domain"].nunique(),
            *(mean(where(part, method=m), "accuracy") for m in methods),
        ]
        for name, part in results("text").groupby("data", sort=False)
    ]
    return table(
        ["Texts", "Domains", "`cmbrl`", "Words alone", "Peer: TF-IDF", "Peer: vectors"], rows
    )


def planted(results: Results) -> str:
    rows = []
    for (task, nonlinear, column), part in results("planted").groupby(
        ["task", "nonlinear", "column"], sort=False
    ):
        spelling = (3, 1) if task == "regression" else (1, 100)
        scores = [
            mean(where(part, method=m), "score", *spelling) for m in ("cmbrl", "erm", "oracle")
        ]
        rows.append([task, "nonlinear" if nonlinear else "linear", column, seeds(part), *scores])
    return table(
        ["Task", "Causes", "Planted column", "Seeds", "`cmbrl`", "`erm`", "Without it"], rows
    )


def default_targets(results: Results) -> str:
    def gain(name: str, metric: str, other: str, **wanted: object) -> float:
        ours, theirs = (results.average(name, metric, method=m, **wanted) for m in ("cmbrl", other))
        return ours - theirs

    def worst_planted(task: str) -> float:
        cases = [
            (kind, column) for kind in (False, True) for column in ("reversed", "absent", "noise")
        ]
        gains = [
            gain("planted", "score", "oracle", task=task, nonlinear=k, column=c) for k, c in cases
        ]
        return float(np.min(gains))

    own, erm = (
        results("digits", setting="packaged", method=m)["accuracy"].mean() for m in ("cmbrl", "erm")
    )
    three = results("digits", setting="three-class", method="cmbrl")
    pacs = results("table3", data="pacs", backbone=DINOV2, method="cmbrl")["accuracy"].mean()
    return targets(
        target("The default run, unseen domain", 100 * own, 71, "{:.1f}"),
        target("`erm` on the same digits", 100 * erm, 20, "{:.1f}", most=True),
        target(
            "Three classes, over the ceiling",
            100 * (three["accuracy"] - three["ceiling"]).mean(),
            -6,
            "{:+.1f}",
        ),
        target(
            "Heart, over logistic regression",
            100 * gain("tables", "accuracy", "reference", table="heart"),
            -3,
            "{:+.1f}",
        ),
        target(
            "Bike rentals, over an MLP",
            gain("tables", "r2", "reference", table="bike-hour"),
            -0.03,
            "{:+.3f}",
        ),
        target("PACS with the default backbone", 100 * pacs, 90, "{:.1f}"),
        target(
            "The same, over `erm`",
            100 * gain("table3", "accuracy", "erm", data="pacs", backbone=DINOV2),
            -1,
            "{:+.1f}",
        ),
        target(
            "Planted column, worst case of classification",
            100 * worst_planted("classification"),
            -4,
            "{:+.1f}",
        ),
        target("The same for regression", worst_planted("regression"), -0.04, "{:+.3f}"),
    )
