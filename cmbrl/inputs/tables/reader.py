"""The reader of tables, whose columns may hold numbers, categories, dates or free text."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

import numpy as np
import pandas as pd
from torch import nn

from cmbrl.errors import InputError, listing, nearest_name
from cmbrl.inputs.arrays import looks_like_pixels
from cmbrl.inputs.dataset import Array, Inputs
from cmbrl.inputs.reader import GROUP_ADVICE, Field, Reader, Reading, Setup, Wanted
from cmbrl.inputs.tables.columns import Column, ColumnFitter, LeftOut, NumberColumn
from cmbrl.inputs.tables.identifiers import identifies_subjects, people_of
from cmbrl.inputs.text.reader import TextColumns
from cmbrl.inputs.wide import LinearMap
from cmbrl.io.arrays import as_strings, from_other_libraries, is_sparse
from cmbrl.io.cells import Names, as_text
from cmbrl.io.dates import DateFormat
from cmbrl.io.files import read_table
from cmbrl.io.numbers import TableMarks
from cmbrl.storage.records import Json, Trust
from cmbrl.utils import limits
from cmbrl.utils.rows import Hints, Rows

FEWER_COLUMNS = "Leave out the ones that do not matter."
PIXEL_NAME = re.compile(r"(?i)(pix[a-z]*|px|col|column|feature|[fpvx])?[\W_]*[0-9]+([x_][0-9]+)?")
"""A name that gives only a position, as pixel7, x7 and 3x4 do, and q7 and rs7 do not."""


@dataclass(frozen=True)
class TableReader(Reader):
    """Turns a table's columns into numbers, matching them by name.

    The values of the text columns come after all others.
    """

    kind: ClassVar = "table"
    given: list[str]
    """The columns that training was given, in order."""
    columns: list[Column] = field(default_factory=list)
    text: TextColumns = field(default_factory=TextColumns)

    @classmethod
    def start(cls, x: pd.DataFrame, setup: Setup) -> Self:
        limits.refuse_above(limits.COLUMNS, x.shape[1], "columns", FEWER_COLUMNS)
        reader = cls(list(_with_text_names(x).columns))
        data = setup.params.data
        used = reader.find([*data.categorical, *data.text, *data.keep])
        if both := sorted(set(used).intersection(reader.find(setup.ignored))):
            raise InputError(f"{listing(both)} cannot be both dropped and used.")
        return reader

    def find(self, names: Iterable[str]) -> list[str]:
        """Spell the user's names as the table does."""
        return list(map(Names("column", self.given).find, names))

    def fit(self, x: pd.DataFrame, labels: Rows, setup: Setup) -> tuple[Self, Reading]:
        data = setup.params.data
        table = _with_text_names(x)
        person = people_of(table, labels.group.numpy())
        table = table.drop(columns=self.find(setup.ignored))
        categories, texts, kept = map(self.find, (data.categorical, data.text, data.keep))
        fitter = ColumnFitter(TableMarks(table), person)
        columns: list[Column] = []
        left_out: dict[str, list[str]] = {}
        for name in table.columns.drop(texts):
            fit = fitter.fit_category if name in categories else fitter.fit
            try:
                columns.append(fit(table[name], keep=name in kept))
            except LeftOut as reason:
                left_out.setdefault(str(reason), []).append(name)
        notes = {why: f"Left out as {why}: {listing(names)}." for why, names in left_out.items()}
        notes = fitter.notes | notes | _subject_notes(table, texts, labels)
        if not columns and not texts:
            raise InputError(" ".join(["No column is left to learn from.", *notes.values()]))
        reader = replace(self, columns=columns)
        count = len(reader.names)
        limits.refuse_above(limits.COLUMNS, count, "columns and categories", FEWER_COLUMNS)

        reading = reader.read(table, setup.params.device)
        for column in (column for column in columns if isinstance(column, NumberColumn)):
            topics = ("words", "bounds")
            column.noted.extend(t for t in topics if f"{t} in {column.name}" in reading.notes)
        text, learnt = TextColumns.fit({n: column_texts(table[n]) for n in texts}, labels, setup)
        values = np.hstack([reading.values, learnt.values]) if texts else reading.values
        reading = replace(reading, values=values, wide=learnt.wide, notes=reading.notes | notes)
        return replace(reader, text=text), reading

    def _parts(self) -> list[tuple[str, list[str]]]:
        """Pair each column that is read with the names of its values."""
        return [(column.name, column.names) for column in self.columns] + self.text.parts()

    @cached_property
    def _origins(self) -> list[str]:
        """Name the user's column that each value comes from."""
        return [name for name, values in self._parts() for _ in values]

    def needed(self, wanted: Wanted = None) -> list[str]:
        """List the user's columns that the wanted values come from."""
        origins = self._origins
        return list(dict.fromkeys(origins if wanted is None else (origins[i] for i in wanted)))

    def accept(self, x: Any) -> Inputs:
        """Take a frame, an array with the training columns in order, or one column's cells."""
        x = from_other_libraries(x)
        if isinstance(x, pd.DataFrame):
            return x
        if len(self.needed()) == 1 and (strings := as_strings(x)) is not None:
            return strings.to_frame(self.needed()[0])
        values = x.toarray() if is_sparse(x) else np.asarray(x, getattr(x, "dtype", object))
        if values.shape[1:] != (len(self.given),):
            raise InputError(f"This model needs a table with the columns {listing(self.given)}.")
        return pd.DataFrame(values, columns=self.given)

    def read_file(
        self, path: Path, wanted: Wanted, others: Sequence[str], notes: list[str] | None
    ) -> pd.DataFrame:
        """Read a table file. The `others` stay as written, and do not choose its header."""
        numeric = [column.name for column in self.columns if isinstance(column, NumberColumn)]
        names = self.needed(wanted) or self.given
        return read_table(path, names, numeric=numeric, verbatim=others, training_notes=notes)

    def read(self, x: pd.DataFrame, device: str, wanted: Wanted = None) -> Reading:
        table = _with_text_names(x)
        present = Names("column", table.columns.tolist())
        found = {name: present.get(name) for name in self.needed(wanted)}
        if missing := [name for name in found if found[name] is None]:
            spare = set(table.columns).difference(self.given)
            raise InputError(
                f"The model needs the column{'s' * (len(missing) > 1)} {listing(missing)}, which "
                f"the table lacks.{nearest_name(missing[0], spare)}"
            )
        cells = {name: table[spelling] for name, spelling in found.items() if len(table)}
        marks = TableMarks(table)
        reading = Reading(np.full((len(table), len(self._origins)), np.nan, order="F"))
        for column, part in zip(self.columns, self.fields, strict=False):
            if column.name in cells:
                encoded = column.encode(cells[column.name], marks, reading)
                for position, values in zip(part.columns, encoded, strict=True):
                    reading.values[:, position] = values
        texts = {
            name: column_texts(cells[name]) for name in self.text.vocabularies if name in cells
        }
        if not texts:
            return reading
        text = self.text.read(texts, len(table), device)
        reading.values[:, -text.values.shape[1] :] = text.values
        return replace(reading, wide=text.wide)

    @property
    def linear_maps(self) -> list[LinearMap]:
        return self.text.maps

    def with_scores(self, maps: Sequence[LinearMap]) -> Self:
        return replace(self, text=self.text.with_scores(maps))

    @property
    def names(self) -> list[str]:
        return [name for _, names in self._parts() for name in names]

    @property
    def sources(self) -> list[int]:
        position = {name: i for i, name in enumerate(self.given)}
        return [position[name] for name in self._origins]

    @cached_property
    def fields(self) -> list[Field]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self._origins):
            positions.setdefault(name, []).append(position)
        found = []
        for column in self.columns:
            own = positions.pop(column.name)
            indicators = dict(zip(getattr(column, "categories", []), own, strict=False))
            found.append(Field(column.name, column.kind, own, missing=indicators.get("")))
        return found + [Field(name, "text", own) for name, own in positions.items()]

    def present(self, x: pd.DataFrame) -> Wanted:
        names = Names("column", map(str, x.columns))
        return [i for part in self.fields if names.get(part.name) for i in part.columns]

    @property
    def width(self) -> int:
        return len(self.given)

    @property
    def given_names(self) -> list[str]:
        return self.given

    @property
    def user_module(self) -> nn.Module | None:
        return self.text.encoder.user_module if self.text.encoder else None

    def hints(self, values: Array, setup: Setup) -> Hints:
        kept = set(self.find(setup.params.data.keep))
        keep = [i for i, name in enumerate(self._origins) if name in kept]
        are_positions = all(map(PIXEL_NAME.fullmatch, self.needed()))
        if not keep and are_positions and looks_like_pixels(values, self.sources):
            return Hints(channels=1)
        # Each topic of a text can be removed alone, so it counts as its own source.
        texts = set(self.find(setup.params.data.text))
        sources = [-1 - i if self.given[s] in texts else s for i, s in enumerate(self.sources)]
        return replace(Hints.for_table(), keep=keep, sources=sources)

    def texts(self, x: pd.DataFrame) -> dict[str, list[str]]:
        table = _with_text_names(x)
        names = Names("column", table.columns)
        return {
            name: column_texts(table[column])
            for name in self.text.vocabularies
            if (column := names.get(name))
        }

    def interface(self, wanted: Wanted, outputs: list[tuple[str, str]]) -> Json:
        needed = self.needed(wanted)
        columns = [(name, bool(needed)) for name in needed or self.given]
        return {"inputs": {"columns": columns}, "outputs": outputs}

    def save(self, folder: Path) -> Json:
        columns = [{"kind": column.kind, **asdict(column)} for column in self.columns]
        return {"given": self.given, "columns": columns, "text": self.text.save(folder)}

    @classmethod
    def load(cls, folder: Path, fields: Json, trust: Trust) -> Self:
        kinds: dict[str, type[Column]] = {column.kind: column for column in get_args(Column)}
        columns = []
        for stored in map(dict, fields["columns"]):
            if "format" in stored:
                stored["format"] = DateFormat(**stored["format"])
            columns.append(kinds[stored.pop("kind")](**stored))
        return cls(fields["given"], columns, TextColumns.load(folder, fields["text"], trust))


def _with_text_names(table: pd.DataFrame) -> pd.DataFrame:
    """Make the column names distinct strings, and the index unique."""
    if table.columns.inferred_type != "string":
        table = table.rename(columns=str)
    if not table.columns.is_unique:
        repeated = table.columns[table.columns.duplicated()][0]
        raise InputError(f"Two columns are named {repeated!r}. Rename or delete one.")
    if table.index.is_unique and table.index.nlevels == 1:
        return table
    return table.reset_index(drop=True)


def column_texts(cells: pd.Series) -> list[str]:
    """Read a column of text. An empty cell is an empty text."""
    return list(as_text(cells).fillna("").str.replace("\r\n", "\n"))


def _subject_notes(table: pd.DataFrame, texts: Collection[str], labels: Rows) -> dict[str, str]:
    """Name the columns that join rows of different groups, unless most rows are grouped already."""
    first = ~pd.Index(labels.group.numpy()).duplicated()
    if first.mean() < 0.5:
        return {}
    y = labels.y.numpy()[first]
    found = [
        name for name in table.columns.drop(texts) if identifies_subjects(table[name][first], y)
    ]
    note = f"Several rows seem to share one subject, by the column {listing(found)}. {GROUP_ADVICE}"
    return {"subjects": note} if found else {}
