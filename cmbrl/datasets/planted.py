"""Tables with a planted shortcut: a column that follows the label, and reverses when unseen."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cmbrl.inputs.dataset import Array

SHORTCUT = "shortcut"
COLUMNS, CAUSES = 10, 5


@dataclass(frozen=True)
class Planted:
    x: pd.DataFrame
    y: Array
    domain: Array
    seen: Array


def planted_table(
    seed: int,
    *,
    task: str = "classification",
    rows: int = 2_000,
    nonlinear: bool = False,
    binary: bool = False,
    unseen: str = "reversed",
    columns: int = COLUMNS,
) -> Planted:
    """Three training domains and an unseen one, each of that many rows.

    The shortcut is the label times a strength, plus noise; or with `binary`, the label flipped at
    some rate. When unseen it is `reversed` or `absent`. With `noise` it is noise everywhere.
    """
    rng = np.random.default_rng(seed)
    domain = np.repeat(np.arange(4), rows)
    x = rng.normal(size=(len(domain), columns)) + 0.3 * rng.normal(size=(4, columns))[domain]
    signal = x[:, :CAUSES] @ (rng.uniform(0.5, 1, CAUSES) * rng.choice([-1, 1], CAUSES))
    if nonlinear:
        signal = x[:, 0] * x[:, 1] + 1.5 * np.sin(1.5 * x[:, 2]) + np.abs(x[:, 3]) + 0.5 * x[:, 4]
    y = (signal - signal.mean()) / signal.std() + 0.55 * rng.normal(size=len(domain))
    driver = y / y.std() if task == "regression" else np.sign(y)
    last = {"reversed": -1, "absent": 0, "noise": 0}[unseen]
    if binary:
        agreement = np.array([0.9, 0.75, 0.6, 0.8 * last])[domain] * (unseen != "noise")
        shortcut = np.sign(y) * np.where(rng.random(len(y)) < (1 + agreement) / 2, 1, -1)
    else:
        strength = np.array([2.0, 1.4, 0.8, 1.5 * last])[domain] * (unseen != "noise")
        shortcut = strength * driver + rng.normal(size=len(y))
    table = pd.DataFrame(x, columns=[f"x{i}" for i in range(columns)]).assign(
        **{SHORTCUT: shortcut}
    )
    return Planted(table, y if task == "regression" else (y > 0).astype(int), domain, domain < 3)
