"""The blocks of docs/results.md."""

from collections.abc import Sequence
from typing import get_args

import pandas as pd

from benchmarks.pages.tables import (
    NOT_MEASURED,
    Results,
    mean,
    seeds,
    table,
    target,
    targets,
    where,
)
from benchmarks.paper.table1 import METHODS
from benchmarks.paper.table2 import BASELINES, MAIN, NARROW, WIDE
from benchmarks.paper.table3 import DINOV2
from cmbrl.datasets.celeba import CONTROL, DEGENERATE_SETTINGS, SOUND_SETTINGS
from cmbrl.params.schema import PriorName

QUOTED_1 = {
    "cmbrl-paper": "76.4 / 74.1",
    "erm": "85.7 / 10.3",
    "minmax": "84.3 / 10.9",
    "irm": "59.3 / 62.8",
    "icarl": "70.6 / 68.8",
}
QUOTED_2 = {
    "cmbrl": 76.2,
    "erm": 60.7,
    "groupdro": 65.1,
    "mldg": 65.6,
    "coral": 66.7,
    "mmd": 66.2,
    "dann": 68.7,
    "mixup": 69.5,
    "icarl": 71.5,
}
QUOTED_3 = {
    "cmbrl": 89.1, "erm": 83.5, "irm": 85.5, "groupdro": 84.4, "coral": 86.2, "mmd": 84.6,
    "dann": 83.6, "cdann": 82.6, "mixup": 84.6, "mldg": 84.9, "rsc": 85.2, "icarl": 88.7,
}  # fmt: skip
BALANCED = "balanced_accuracy"
HEADLINE = ("cmbrl", "cmbrl-paper", "icarl", "irm", "erm")
IN_TABLE_1 = tuple(dict.fromkeys([*HEADLINE, *METHODS]))


def _digits(name: str, rows: pd.DataFrame) -> list[object]:
    return [name, seeds(rows), mean(rows, "validation_accuracy"), mean(rows, "accuracy")]


def table1(results: Results, methods: Sequence[str] = IN_TABLE_1) -> str:
    rows = [[*_digits(f"`{m}`", results("table1", method=m)), QUOTED_1.get(m, "")] for m in methods]
    return table(["Method", "Seeds", "In distribution", "Unseen", "The paper's, quoted"], rows)


def irm(results: Results) -> str:
    rows = results("irm")
    row = ["IRM, **tuned on the unseen domain**", seeds(rows), mean(rows, "training_accuracy")]
    header = ["Method", "Seeds", "Training rows", "Unseen", "Arjovsky et al.'s, quoted"]
    return table(header, [[*row, mean(rows, "accuracy"), 66.9]])


def figure3(results: Results) -> str:
    priors = get_args(PriorName)
    rows = [
        [data, seeds(part), *(mean(where(part, prior=prior), "mcc", 2, 1) for prior in priors)]
        for data, part in results("figure3").groupby("data", sort=False)
    ]
    return table(["Data", "Seeds", *priors], rows) + "\n\n![MCC of each prior](images/figure3.png)"


def table2(results: Results) -> str:
    found, rows = results("table2"), []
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
    seven = first[first["setting"] != CONTROL]
    methods = [
        [f"`{m}`", *(mean(where(seven, method=m), k) for k in (BALANCED, "accuracy")), QUOTED_2[m]]
        for m in ("cmbrl", "erm", *BASELINES)
    ]
    return "\n\n".join(
        [
            table(header, rows),
            f"Each method over the seven settings at {NARROW}, one seed:",
            table(["Method", "Balanced accuracy", "Accuracy", "The paper's, quoted"], methods),
            "That seed's images with neither attribute, the spurious one, the target, and both:",
            table(["Target / spurious", "Training", "Unseen"], counts.to_numpy()),
        ]
    )


def table3(results: Results, name: str = "table3") -> str:
    parts = []
    for (data, backbone), found in results(name).groupby(["data", "backbone"], sort=False):
        domains, rows = list(found["test_domain"].unique()), []
        for method, part in found.groupby("method", sort=False):
            scores = [mean(where(part, test_domain=domain), "accuracy") for domain in domains]
            quoted = QUOTED_3.get(method, "") if data == "pacs" else ""
            rows.append([f"`{method}`", seeds(part), *scores, mean(part, "accuracy"), quoted])
        header = ["Method", "Seeds", *domains, "Average", "The paper's (ResNet-50), quoted"]
        parts.append(f"**{data.upper()}, `{backbone}`**\n\n{table(header, rows)}")
    return "\n\n".join(parts)


def ablation(results: Results) -> str:
    rows = [
        [*_digits(name, part), f"{part['blanket'].mean():.0f} of {part['latents'].mean():.0f}"]
        for name, part in results("ablation").groupby("variant", sort=False)
    ]
    return table(["Variant", "Seeds", "In distribution", "Unseen", "Latents read"], rows)


def _score(results: Results, name: str, column: str = "accuracy", **wanted: object) -> float:
    return 100 * results.average(name, column, **wanted)


def _best_other(results: Results, name: str, column: str = "accuracy", **wanted: object) -> float:
    """Of the baselines that were run."""
    others = [method for method in METHODS if not method.startswith("cmbrl")]
    return float(
        pd.Series([_score(results, name, column, method=m, **wanted) for m in others]).max()
    )


def _mcc(results: Results, data: str) -> pd.Series:
    priors = get_args(PriorName)
    return (
        pd.Series({p: _score(results, "figure3", "mcc", data=data, prior=p) for p in priors}) / 100
    )


def claims(results: Results) -> str:
    def claim(text: str, evidence: str, own: float, other: float) -> list[str]:
        if pd.isna(own - other):
            return [text, NOT_MEASURED, ""]
        return [text, evidence.format(own, other), "yes" if own > other else "**no**"]

    paper, own = (_score(results, "table1", method=m) for m in ("cmbrl-paper", "cmbrl"))
    mcc, seeded = _mcc(results, "strong"), _mcc(results, "cmnist")
    celeba = {"setting": SOUND_SETTINGS + DEGENERATE_SETTINGS, "agreement": NARROW, "seed": 0}
    pacs = {"data": "pacs", "backbone": DINOV2}
    rows = [
        claim(
            "The method as written reaches 74.1 ± 1.5 on Colored MNIST",
            "`cmbrl-paper` {:.1f}",
            paper,
            72.6,
        ),
        claim(
            "That range can be reached without the unseen domain",
            "`cmbrl` {:.1f}, by this project's correction",
            own,
            72.6,
        ),
        claim(
            "CMBRL beats the baselines there",
            "`cmbrl` {:.1f}, the best of them {:.1f}",
            own,
            _best_other(results, "table1"),
        ),
        claim(
            "The blanket predicts better than the parents",
            "{:.1f} against {:.1f}, both corrected",
            _score(results, "ablation", variant="then jitter (= cmbrl)"),
            _score(results, "ablation", variant="cmbrl on the parents only"),
        ),
        *(
            claim(
                f"NF-iVAE identifies better than VAE and iVAE, {how}",
                "MCC {:.2f} against {:.2f}",
                found["nonfactorized"],
                max(found["standard"], found["factorized"]),
            )
            for how, found in (("between seeds", seeded), ("against true latents", mcc))
        ),
        claim(
            "CMBRL beats the baselines on CelebA",
            "`cmbrl` {:.1f}, the best of them {:.1f}",
            _score(results, "table2", BALANCED, method="cmbrl", **celeba),
            _best_other(results, "table2", BALANCED, **celeba),
        ),
        claim(
            "CMBRL beats the baselines on PACS",
            "`cmbrl` {:.1f}, the best of them {:.1f}, on DINOv2",
            _score(results, "table3", method="cmbrl", **pacs),
            _best_other(results, "table3", **pacs),
        ),
    ]
    return table(["Claim", "Measured here", "Reproduced"], rows)


def paper_targets(results: Results) -> str:
    def celeba(method: str, setting: object, agreement: object) -> float:
        return _score(
            results, "table2", BALANCED, method=method, setting=setting, agreement=agreement
        )

    narrow, wide = (
        celeba("cmbrl", SOUND_SETTINGS, a) - celeba("erm", SOUND_SETTINGS, a)
        for a in (NARROW, WIDE)
    )
    erm, oracle, own = (celeba(method, CONTROL, (NARROW, WIDE)) for method in MAIN)
    pacs = _score(results, "table3", method="cmbrl", data="pacs", backbone=DINOV2)
    best = _best_other(results, "table3", data="pacs", backbone=DINOV2)
    mcc = _mcc(results, "strong").max()
    return targets(
        target("Colored MNIST, full", _score(results, "table1", method="cmbrl"), 73.5, "{:.1f}"),
        target(f"CelebA, five sound settings at {NARROW}, over ERM", narrow, 2, "{:+.1f}"),
        target(f"The same at {WIDE}", wide, 0.1, "{:+.1f}"),
        target(
            "Smiling / Male, of the way from ERM to the oracle",
            (own - erm) / (oracle - erm),
            0.75,
            "{:.0%}",
        ),
        target("PACS, frozen DINOv2", pacs, 93.2, "{:.1f}"),
        target("The same, over the best baseline in Table 3", pacs - best, -0.5, "{:+.1f}"),
        target("MCC of the best prior on `scm`", mcc, 0.85, "{:.2f}"),
        target("IRM with its published settings", _score(results, "irm"), 62, "{:.1f}"),
    )
