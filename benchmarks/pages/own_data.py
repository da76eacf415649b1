"""The blocks of docs/defaults.md and docs/learners.md."""

import numpy as np

from benchmarks.own_data.learners import REFERENCE
from benchmarks.pages.tables import Results, mean, seeds, table, where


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
