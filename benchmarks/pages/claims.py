"""Which of the paper's claims hold. Only the paper's own method can reproduce one."""

import pandas as pd

from benchmarks.pages.paper import SELECTIONS, celeba_by, digits_by, photographs_by
from benchmarks.pages.tables import NOT_MEASURED, Results, table, where
from benchmarks.paper.table2 import BALANCED
from benchmarks.paper.table3 import DINOV2
from benchmarks.paper.tuning import SETTINGS

BASELINES = [name for name in SETTINGS if not name.startswith("cmbrl")]
MIN_CLAIMED = 74.1 - 1.5


def _claim(
    text: str, pairs: list[tuple[float, float]], digits: int = 1, margin: float = 1
) -> list[str]:
    """Each pair has the figure of the paper's method, and one that it must exceed by the margin."""
    if any(pd.isna(own - other) for own, other in pairs):
        return [text, NOT_MEASURED, "", ""]
    cells = [f"{own:.{digits}f} against {other:.{digits}f}" for own, other in pairs]
    holds = [own > other + margin for own, other in pairs]
    verdict = "yes" if holds[0] else "only with an oracle" if holds[-1] else "**no**"
    return [text, *[*cells, ""][:2], verdict]


def _means(rows: pd.DataFrame, column: str = "accuracy") -> pd.Series:
    return 100 * rows.groupby("method")[column].mean().reindex(list(SETTINGS))


def _lead(choices: list[pd.Series], others: list[str]) -> list[tuple[float, float]]:
    return [(means["cmbrl-paper"], means[others].max()) for means in choices]


def _priors(results: Results, data: str) -> list[tuple[float, float]]:
    own, *others = (
        results.average("figure3", "mcc", data=data, method=prior)
        for prior in ("nonfactorized", "standard", "factorized")
    )
    return [(own, max(others))]


def claims(results: Results) -> str:
    digits = [_means(digits_by(results, by)) for by in SELECTIONS]
    celeba = [_means(celeba_by(results, by), BALANCED) for by in SELECTIONS]
    photographs = [photographs_by(results, by) for by in SELECTIONS]
    pacs = [_means(where(rows, data="pacs", backbone=DINOV2)) for rows in photographs]
    others = [name for name in BASELINES if name != "icarl"]
    identifies = "NF-iVAE's MCC beats VAE's and iVAE's"
    rows = [
        _claim(
            "CMBRL reaches 74.1 ± 1.5 on Colored MNIST",
            [(means["cmbrl-paper"], MIN_CLAIMED) for means in digits],
            margin=0,
        ),
        _claim("It beats the baselines there, iCaRL aside", _lead(digits, others)),
        _claim("Its blanket beats iCaRL's parents there", _lead(digits, ["icarl"])),
        _claim("It beats the baselines on CelebA", _lead(celeba, BASELINES)),
        _claim("It beats the baselines on PACS", _lead(pacs, BASELINES)),
        _claim(f"{identifies}, between seeds", _priors(results, "cmnist"), 2, 0.01),
        _claim(f"{identifies}, against true latents", _priors(results, "strong"), 2, 0.01),
    ]
    return table(["Claim", "Measured", "With an oracle", "Reproduced"], rows)
