"""Write a CSV file that a spreadsheet can open without running anything in it."""

import re
from pathlib import Path

import pandas as pd

from cmbrl.inputs.names import NUMBER
from cmbrl.storage.files import staged_folder

_FORMULA = re.compile(rf"(?!{NUMBER}$)(?:[\t\r]|\s*[=+\-@].)", re.DOTALL)


def _as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def as_csv(table: pd.DataFrame) -> bytes:
    """Spell a table. Text that would be read as a formula gets a leading apostrophe."""
    safe = table.rename(columns=_as_text)
    for name in safe.select_dtypes(exclude=["number", "bool"]):
        safe[name] = pd.Series([_as_text(value) for value in safe[name]], safe.index, dtype=object)
    return str(safe.to_csv(index=False)).encode()


def write_csv(table: pd.DataFrame, path: Path) -> None:
    with staged_folder(path.parent) as new:
        (new / path.name).write_bytes(as_csv(table))
