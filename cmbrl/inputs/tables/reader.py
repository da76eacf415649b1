"""The reader of tables, whose columns may hold numbers, categories, dates or free text."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from torch import nn

from cmbrl.errors import InputError, listing, nearest_name
from cmbrl.inputs.arrays.reader import looks_like_pixels
from cmbrl.inputs.dataset import Array, Inputs
from cmbrl.inputs.reader import GROUP_ADVICE, Field, Reader, Reading, Setup, Wanted
from cmbrl.inputs.tables.columns import Column, NumberColumn, stored_column
from cmbrl.inputs.tables.identifiers import identifies_subjects, people_of
from cmbrl.inputs.tables.inference import ColumnFitter, LeftOut
from cmbrl.inputs.text.reader import TextColumns
from cmbrl.inputs.wide import LinearMap
from cmbrl.io.arrays import as_strings, from_other_libraries, is_sparse, read_new_rows
from cmbrl.io.cells import Names, as_text
from cmbrl.io.files import is_table, read_table
from cmbrl.io.numbers import TableMarks
from cmbrl.storage.records import Json, Trust
from cmbrl.utils import limits
from cmbrl.utils.rows import Hints, Rows

EXCERPT_LENGTH = 200
FEWER_COLUMNS = "Leave out the ones that do not matter."
PIXEL_NAME = re.compile(r"(?i)(pix[a-z]*|px|col|column|feature|[fpvx])?[\W_]*[0-9]+([x_][0-9]+)?")
"""A name that gives only a position, as pixel7, x7 and 3x4 do, and q7 and rs7 do not."""


@dataclass(frozen=True)
class TableReader(Reader):
    """Turns a table's columns into numbers, matching them by name.

    The values of the text columns come after all others.
    """

    kind: ClassVar = "table"
    options: ClassVar = ("data.text_backbone", "data.text", "data.keep", "data.categorical")
    given: list[str]
    """The columns that training was given, in order."""
    columns: list[Column] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each of the other columns is not read."""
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
        left_out = {}
        for name in table.columns.drop(texts):
            fit = fitter.fit_category if name in categories else fitter.fit
            try:
                columns.append(fit(table[name], keep=name in kept))
            except LeftOut as reason:
                left_out[name] = str(reason)
        notes = fitter.notes | _left_out_notes(left_out) | _subject_notes(table, texts, labels)
        reader = replace(self, columns=columns, left_out=left_out)
        if not columns and not texts:
            raise InputError(" ".join(["No column is left to learn from.", *notes.values()]))
        limits.refuse_above(
            limits.COLUMNS, len(reader.names), "columns and categories", FEWER_COLUMNS
        )

        reading = reader.read(table, setup.params.device)
        text, learnt = TextColumns.fit({n: _texts(table[n]) for n in texts}, labels, setup)
        values = np.hstack([reading.values, learnt.values]) if texts else reading.values
        reading = replace(reading, values=values, wide=learnt.wide)
        return replace(reader, text=text), replace(reading, notes=reading.notes | notes)

    def _parts(self) -> list[tuple[str, list[str]]]:
        """Pair each column that is read with the names of its values."""
        return [(column.name, column.names) for column in self.columns] + self.text.parts()

    def needed(self, wanted: Wanted = None) -> list[str]:
        """List the user's columns that the wanted values come from."""
        origins = [name for name, values in self._parts() for _ in values]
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

    def open(self, path: Path, wanted: Wanted = None, notes: list[str] | None = None) -> Inputs:
        if not is_table(path):
            is_array = path.suffix.lower() == ".npz"
            return self.accept(read_new_rows(path) if is_array else None)
        return self.read_file(path, wanted, [], notes)

    def read_file(
        self, path: Path, wanted: Wanted, others: Sequence[str], notes: list[str] | None
    ) -> pd.DataFrame:
        """Read a table file. The `others` stay as written, and do not choose its header."""
        numeric = [column.name for column in self.columns if isinstance(column, NumberColumn)]
        names = self.needed(wanted) or self.given
        return read_table(path, names, numeric=numeric, verbatim=others, training_notes=notes)

    def read(self, x: pd.DataFrame, device: str, wanted: Wanted = None) -> Reading:
        table = _with_text_names(x)
        needed = self.needed(wanted)
        present = Names("column", table.columns)
        found = {name: present.get(name) for name in needed}
        if missing := [name for name in needed if found[name] is None]:
            spare = set(table.columns).difference(self.given)
            raise InputError(
                f"The model needs the column{'s' * (len(missing) > 1)} {listing(missing)}, which "
                f"the table lacks.{nearest_name(missing[0], spare)}"
            )
        marks = TableMarks(table)
        columns = {column.name: column for column in self.columns}
        reading = Reading(np.full((len(table), len(self.names)), np.nan, order="F"))
        texts = {}
        for part in self.fields:
            if part.name not in found or not len(table):
                continue
            cells = table[found[part.name]]
            if part.name in columns:
                encoded = columns[part.name].encode(cells, marks, reading)
                for position, values in zip(part.columns, encoded, strict=True):
                    reading.values[:, position] = values
            else:
                texts[part.name] = _texts(cells)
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
        return [position[name] for name, values in self._parts() for _ in values]

    @property
    def fields(self) -> list[Field]:
        columns = {column.name: column for column in self.columns}
        found: dict[str, Field] = {}
        start = 0
        for name, names in self._parts():
            keys = getattr(columns.get(name), "categories", [])[: len(names)]
            missing = start + keys.index("") if "" in keys else None
            kind = columns[name].kind if name in columns else "text"
            part = found.setdefault(name, Field(name, kind, [], missing))
            part.columns.extend(range(start, start + len(names)))  # A text has several parts.
            start += len(names)
        return list(found.values())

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
        keep = [i for i, source in enumerate(self.sources) if self.given[source] in kept]
        are_positions = all(map(PIXEL_NAME.fullmatch, self.needed()))
        if not keep and are_positions and looks_like_pixels(values, self.sources):
            return Hints(channels=1)
        # Each topic of a text can be removed alone, so it counts as its own source.
        texts = set(self.find(setup.params.data.text))
        sources = [-1 - i if self.given[s] in texts else s for i, s in enumerate(self.sources)]
        return replace(Hints.for_table(), keep=keep, sources=sources)

    def excerpts(self, x: pd.DataFrame) -> dict[str, list[str]]:
        table = _with_text_names(x)
        found = {name: Names("column", table.columns).get(name) for name in self.text.vocabularies}
        return {
            name: list(map(_excerpt, _texts(table[column])))
            for name, column in found.items()
            if column is not None
        }

    def interface(self, wanted: Wanted, outputs: list[tuple[str, str]]) -> Json:
        needed = self.needed(wanted)
        columns = [(name, bool(needed)) for name in needed or self.given]
        return {"inputs": {"columns": columns}, "outputs": outputs}

    def save(self, folder: Path) -> Json:
        columns = [{"kind": column.kind, **asdict(column)} for column in self.columns]
        return {**vars(self), "columns": columns, "text": self.text.save(folder)}

    @classmethod
    def load(cls, folder: Path, fields: Json, trust: Trust) -> Self:
        text = TextColumns.load(folder, fields["text"], trust)
        columns = [stored_column(**column) for column in fields["columns"]]
        return cls(fields["given"], columns, fields["left_out"], text)


def _with_text_names(table: pd.DataFrame) -> pd.DataFrame:
    """Make the column names distinct strings, and the index unique."""
    table = table.rename(columns=str)
    if len(repeated := table.columns[table.columns.duplicated()]):
        raise InputError(f"Two columns are named {repeated[0]!r}. Rename or delete one.")
    if table.index.is_unique and table.index.nlevels == 1:
        return table
    return table.reset_index(drop=True)


def _texts(cells: pd.Series) -> list[str]:
    return list(as_text(cells).fillna("").str.replace("\r\n", "\n"))


def _excerpt(text: str) -> str:
    return text if len(text) <= EXCERPT_LENGTH else f"{text[:EXCERPT_LENGTH]}…"


def _left_out_notes(left_out: dict[str, str]) -> dict[str, str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in left_out.items():
        by_reason.setdefault(reason, []).append(name)
    return {why: f"Left out as {why}: {listing(names)}." for why, names in by_reason.items()}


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
