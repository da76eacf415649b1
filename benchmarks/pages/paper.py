"""The tables of docs/results.md."""

from collections.abc import Sequence

import pandas as pd

from benchmarks.pages.tables import Results, mean, seeds, table, where
from benchmarks.paper.celeba import METHODS as HELPED
from benchmarks.paper.figure3 import METHODS
from benchmarks.paper.table1 import ROWS
from benchmarks.paper.table2 import BALANCED, MAIN, NARROW, TUNED, WIDE
from benchmarks.paper.tuning import SETTINGS, selected
from cmbrl.datasets.celeba import CONTROL, DEGENERATE_SETTINGS, SOUND_SETTINGS

QUOTED_1 = {
    "cmbrl-paper": 74.1, "erm": 10.3, "minmax": 10.9, "irm": 62.8, "icarl": 68.8, "f-irm": 60.0,
    "v-irm": 49.2, "causalrep": 68.6, "ctrans": 72.5,
}  # fmt: skip
QUOTED_2 = {
    "cmbrl-paper": 76.2, "erm": 60.7, "groupdro": 65.1, "mldg": 65.6, "coral": 66.7, "mmd": 66.2,
    "dann": 68.7, "mixup": 69.5, "causalrep": 60.4, "ctrans": 66.3, "icarl": 71.5,
}  # fmt: skip
QUOTED_3 = {
    "cmbrl-paper": 89.1, "erm": 83.5, "irm": 85.5, "groupdro": 84.4, "coral": 86.2, "mmd": 84.6,
    "dann": 83.6, "cdann": 82.6, "mixup": 84.6, "mldg": 84.9, "rsc": 85.2, "icarl": 88.7,
    "mtl": 84.6, "arm": 85.1, "sagnet": 86.3,
}  # fmt: skip
QUOTED_AUTHORS = {"irm": 66.9, "vrex": 68.7}
LATENTS = {
    "pca": "PCA", "fastica": "FastICA", "standard": "VAE", "factorized": "iVAE",
    "nonfactorized": "NF-iVAE",
}  # fmt: skip
READ_THE_BATCH = ("arm", "mtl")
SELECTIONS = ("training", "oracle")


def _named(row: str) -> str:
    method, *rest = row.split()
    return " ".join([f"`{method}`", *rest, *["†"] * (method in READ_THE_BATCH)])


def _digits(name: str, rows: pd.DataFrame) -> list[object]:
    return [name, seeds(rows), mean(rows, "validation_accuracy"), mean(rows, "accuracy")]


def digits_by(results: Results, by: str) -> pd.DataFrame:
    return selected(results("table1"), by, ["method"], "accuracy")


def celeba_by(results: Results, by: str) -> pd.DataFrame:
    """Take the first seed of the paper's seven settings, for the methods that are tuned on all."""
    seven = SOUND_SETTINGS + DEGENERATE_SETTINGS
    rows = results("table2", agreement=NARROW, setting=seven)
    rows = where(rows, seed=rows["seed"].min(), method=("cmbrl", *TUNED))
    counts = rows["method"].value_counts().items()
    whole = tuple(name for name, count in counts if count == len(seven) * len(SETTINGS[str(name)]))
    return selected(where(rows, method=whole), by, ["setting", "method"], BALANCED)


def photographs_by(results: Results, by: str, name: str = "table3") -> pd.DataFrame:
    """Leave out a seed that lacks some domains, as an interrupted one does."""
    run = ["data", "backbone", "method"]
    domains = results(name).groupby("data")["test_domain"].nunique()
    rows = selected(results(name), by, [*run, "test_domain"], "accuracy")
    found = rows.groupby([*run, "seed"])["test_domain"].transform("nunique")
    return rows[found == rows["data"].map(domains)]


def table1(results: Results) -> str:
    rows, choices = [], [digits_by(results, by) for by in SELECTIONS]
    for name in ROWS:
        parts = [where(part, method=name) for part in choices]
        scores = [mean(part, key) for part in parts for key in ("validation_accuracy", "accuracy")]
        rows.append([_named(name), min(map(seeds, parts)), *scores, QUOTED_1.get(name, "")])
    header = ["Seen", "Unseen", "Oracle: seen", "Oracle: unseen"]
    return table(["Method", "Seeds", *header, "The paper's, quoted"], rows)


def irm(results: Results) -> str:
    rows = [
        [f"`{name}`", seeds(part), mean(part, "training_accuracy"), mean(part, "accuracy"), quoted]
        for name, quoted in QUOTED_AUTHORS.items()
        for part in [results("irm", method=name)]
    ]
    return table(
        ["Method", "Seeds", "Training rows", "Oracle: unseen", "Its authors', quoted"], rows
    )


def figure3(results: Results) -> str:
    rows = [
        [
            data,
            seeds(part),
            *(mean(where(part, method=method), "mcc", 2, 1) for method in METHODS),
            mean(part, "blanket_f1", 2, 1) if part["blanket_f1"].count() else "",
        ]
        for data, part in results("figure3").groupby("data", sort=False)
    ]
    header = ["Data", "Seeds", *(LATENTS.get(name, f"`{name}`") for name in METHODS)]
    found = table([*header, "Its blanket's F1"], rows)
    return f"{found}\n\n![The MCC of each method](images/figure3.png)"


def table2(results: Results) -> str:
    found, rows = results("table2", tuning="default"), []
    groups = [(name, (name,)) for name in SOUND_SETTINGS] + [
        ("**Mean of these five**", SOUND_SETTINGS)
    ]
    for name, settings in groups + [(name, (name,)) for name in (*DEGENERATE_SETTINGS, CONTROL)]:
        part = where(found, setting=settings)
        scores = [
            mean(where(part, agreement=a, method=m), BALANCED) for a in (NARROW, WIDE) for m in MAIN
        ]
        rows.append([name, seeds(part), *scores])
    header = ["Target / spurious", "Seeds", *(f"{m}, {a}" for a in (NARROW, WIDE) for m in MAIN)]
    first = where(found, seed=found["seed"].min(), agreement=NARROW)
    counts = where(first, method="oracle")[["setting", "training_cells", "unseen_cells"]]
    methods = [
        [
            _named(name),
            *(mean(where(celeba_by(results, by), method=name), BALANCED) for by in SELECTIONS),
            QUOTED_2.get(name, ""),
        ]
        for name in ("cmbrl", *TUNED)
    ]
    return "\n\n".join(
        [
            table(header, rows),
            f"Each method, tuned for each of the seven settings at {NARROW}, on one seed:",
            table(["Method", "Unseen", "Oracle: unseen", "The paper's, quoted"], methods),
            "That seed's images with neither attribute, the spurious one, the target, and both:",
            table(["Target / spurious", "Training", "Unseen"], counts.to_numpy()),
        ]
    )


def celeba(results: Results) -> str:
    found = results("celeba")
    parts = {name: where(found, setting=name) for name in SOUND_SETTINGS} | {"**Mean**": found}
    rows = [
        [name, *(mean(where(part, method=method), BALANCED) for method in HELPED)]
        for name, part in parts.items()
    ]
    return table(["Target / spurious", *map(_named, HELPED)], rows)


def _by_domain(rows: pd.DataFrame, domains: Sequence[str]) -> list[object]:
    scores = [mean(where(rows, test_domain=domain), "accuracy") for domain in domains]
    return [seeds(rows), *scores, mean(rows, "accuracy")]


def table3(results: Results, name: str = "table3") -> str:
    parts, (training, oracle) = [], (photographs_by(results, by, name) for by in SELECTIONS)
    for (data, backbone), found in training.groupby(["data", "backbone"], sort=False):
        domains, rows = list(found["test_domain"].unique()), []
        for method in (name for name in SETTINGS if name in set(found["method"])):
            part = where(found, method=method)
            best = mean(where(oracle, data=data, backbone=backbone, method=method), "accuracy")
            quoted = QUOTED_3.get(method, "") if data == "pacs" else ""
            rows.append([_named(method), *_by_domain(part, domains), best, quoted])
        header = ["Method", "Seeds", *domains, "Average", "Oracle: average", "The paper's, quoted"]
        parts.append(f"**{data.upper()}, `{backbone}`**\n\n{table(header, rows)}")
    return "\n\n".join(parts)


def table3_small(results: Results) -> str:
    found = where(photographs_by(results, "training", "table3-small"), data="pacs")
    domains = list(found["test_domain"].unique())
    parts = found.groupby("backbone", sort=False)
    rows = [[name, *_by_domain(part, domains)] for name, part in parts]
    return table(["ResNet-18", "Seeds", *domains, "Average"], rows)


def ablation(results: Results) -> str:
    rows = [
        [*_digits(name, part), f"{part['blanket'].mean():.0f} of {part['latents'].mean():.0f}"]
        for name, part in results("ablation").groupby("variant", sort=False)
    ]
    return table(["Variant", "Seeds", "Seen", "Unseen", "Latents given"], rows)
