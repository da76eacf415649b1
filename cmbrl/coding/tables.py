"""Data frames. Columns are matched by name."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from cmbrl import limits
from cmbrl.coding.reader import Reading
from cmbrl.data.dataset import ImageFiles, Inputs
from cmbrl.errors import InputError, listing, nearest_name
from cmbrl.storage import Json
from cmbrl.tables.cells import Names
from cmbrl.tables.columns import KINDS, Column, LeftOut, fit_column


@dataclass(frozen=True)
class TableReader:
    kind: ClassVar = "table"
    given: list[str]
    """The columns that training was given, in order."""
    columns: list[Column]
    left_out: dict[str, str]
    """Why each of the other columns is not read."""

    @classmethod
    def fit(cls, table: pd.DataFrame, categorical: Collection[str] = ()) -> Self:
        cure = "Leave out the ones that do not matter."
        limits.refuse_above(limits.COLUMNS, table.shape[1], "columns", cure)
        table = _with_text_names(table)
        categories = set(map(Names("column", table.columns).find, categorical))
        columns, left_out = [], {}
        for name in table.columns:
            try:
                columns.append(fit_column(table[name], name in categories))
            except LeftOut as reason:
                left_out[name] = str(reason)
        reader = cls(list(table.columns), columns, left_out)
        if not columns:
            raise InputError(" ".join(["No column is left to learn from.", *reader.notes]))
        limits.refuse_above(limits.COLUMNS, len(reader.names), "columns and categories", cure)
        return reader

    @property
    def notes(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.left_out.items():
            by_reason.setdefault(reason, []).append(name)
        return [f"Left out as {reason}: {listing(names)}." for reason, names in by_reason.items()]

    @property
    def image_shape(self) -> None:
        return None

    @property
    def names(self) -> list[str]:
        return [name for column in self.columns for name in column.names]

    @property
    def sources(self) -> list[int]:
        """For each column of the values, the position of the given column that it came from."""
        position = {name: i for i, name in enumerate(self.given)}
        return [position[column.name] for column in self.columns for _ in column.names]

    def read(self, x: Inputs, device: str) -> Reading:
        if isinstance(x, np.ndarray) and x.shape[1:] == (len(self.given),):
            x = pd.DataFrame(x, columns=self.given)
        if isinstance(x, np.ndarray | ImageFiles):
            raise InputError(f"This model needs a table with the columns {listing(self.given)}.")
        table = _with_text_names(x)
        present = Names("column", table.columns)
        if missing := [column.name for column in self.columns if not present.get(column.name)]:
            spare = set(table.columns).difference(self.given)
            raise InputError(
                f"The model needs the column{'s' * (len(missing) > 1)} {listing(missing)}, which "
                f"the table lacks.{nearest_name(missing[0], spare)}"
            )
        values = np.empty((len(table), len(self.names)), order="F")
        coded = (part for c in self.columns for part in c.encode(table[present.find(c.name)]))
        for position, part in enumerate(coded):
            values[:, position] = part
        return Reading(values, {})

    def save(self, folder: Path) -> Json:
        columns = [{"kind": column.kind, **asdict(column)} for column in self.columns]
        return {**vars(self), "columns": columns}

    @classmethod
    def load(cls, folder: Path, fields: Json) -> Self:
        columns = [KINDS[column.pop("kind")](**column) for column in fields.pop("columns")]
        return cls(columns=columns, **fields)


def _with_text_names(table: pd.DataFrame) -> pd.DataFrame:
    table = table.rename(columns=str)
    if len(repeated := table.columns[table.columns.duplicated()]):
        raise InputError(f"Two columns are named {repeated[0]!r}. Rename or delete one.")
    return table
