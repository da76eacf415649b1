"""Plant in one column of new rows the faults that the audit should name."""

import numpy as np
import pandas as pd

from cmbrl.audit import faults

OF_NUMBERS = {
    "times 2.2": faults.SCALE,
    "times 1,000": faults.SCALE,
    "over 38.7": faults.SCALE,
    "70% over 38.7": faults.SCALE,
    "all zero": faults.CODE,
    "code -999": faults.CODE,
    "out of range": faults.RANGE,
    "empty": faults.EMPTY,
}
OF_CATEGORIES = {"recoded": faults.UNKNOWN, "empty": faults.EMPTY}
"""Each with the problem that the audit should call it."""


def broken(
    cells: pd.Series, fault: str, training: pd.Series, rng: np.random.Generator
) -> pd.Series:
    """A code takes the place of a fifth of the cells, and a value out of range of a tenth."""
    match fault:
        case "times 2.2":
            return cells * 2.2
        case "times 1,000":
            return cells * 1_000
        case "over 38.7":
            return cells / 38.7
        case "70% over 38.7":
            return cells.where(rng.random(len(cells)) > 0.7, cells / 38.7)
        case "all zero":
            return cells * 0
        case "code -999":
            return cells.mask(rng.random(len(cells)) < 0.2, -999)
        case "out of range":
            beyond = training.max() + (training.max() - training.min()) * rng.uniform(
                1, 3, len(cells)
            )
            return cells.astype(float).mask(rng.random(len(cells)) < 0.1, beyond)
        case "recoded":
            return cells.mask(cells == cells.mode()[0], "new name")
    return cells * np.nan if cells.dtype.kind in "iuf" else cells.mask(cells.notna())
