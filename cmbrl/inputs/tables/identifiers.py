"""Recognise columns that identify rows, people or other subjects, and measure nothing."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from cmbrl.errors import InputError
from cmbrl.inputs.dataset import Array, group_numbers
from cmbrl.io.cells import as_value_text
from cmbrl.io.numbers import ParsedNumbers, has_fraction
from cmbrl.utils.privacy import count_people

MIN_SUBJECTS = 20
MAX_ROWS_EACH = 100
"""An identifier has many values with few rows each."""
EMAIL = r"[^@\s]@[^@\s]+\.[A-Za-z]{2}"
_PERSON = re.compile(
    r"(?i:(patient|subject|person|participant|customer|user|mrn|ssn|e-?mail|(tele)?phone)"
    r"([\W_]*(id|no|nr|nbr|num|number|name|address|#))?|(first|last|full|sur)[\W_]*name)"
)
_ID = re.compile(rf"(?i:unnamed.*|index|row|#|name|(.*[\W_])?id)|.*[a-z]I[dD]|{_PERSON.pattern}")
_RANK = re.compile(r"(?i).*(rank|position|place).*")


def _is_measured(cells: pd.Series) -> bool:
    """Whether these are times, or numbers with a fraction."""
    if cells.dtype.kind == "f":
        return bool(has_fraction(cells.array[:100].to_numpy(float, na_value=np.nan)).any())
    return bool(cells.dtype.kind in "mM")


def _is_named(pattern: re.Pattern[str], cells: pd.Series) -> bool:
    return bool(pattern.fullmatch(str(cells.name))) and not _is_measured(cells)


def _has_few_rows_each(cells: pd.Series) -> bool:
    counts = as_value_text(cells).value_counts()
    return len(counts) >= MIN_SUBJECTS and counts.mean() <= MAX_ROWS_EACH


def is_row_number(numbers: pd.Series) -> bool:
    """Whether these are distinct whole numbers that are named as an identifier or count the rows.

    A rank is as dense as a row number, but does not follow the order of the rows.
    """
    if len(numbers) < MIN_SUBJECTS or _is_measured(numbers) or not numbers.iloc[:1_000].is_unique:
        return False
    if has_fraction(numbers.to_numpy()).any() or not numbers.is_unique:
        return False
    dense = len(numbers) ** 2 > 30 * np.ptp(numbers)
    in_order = abs(np.sign(np.diff(numbers)).mean()) > 0.8
    return _is_named(_ID, numbers) or (dense and in_order and not _is_named(_RANK, numbers))


def is_identifier(cells: pd.Series) -> bool:
    """Whether a column is named like an identifier, and has many values with few rows each."""
    return _is_named(_ID, cells) and _has_few_rows_each(cells)


def identifies_people(cells: pd.Series) -> bool:
    """Whether each value stands for one person, as an e-mail address or a patient's number does."""
    by_name = _is_named(_PERSON, cells) and as_value_text(cells).nunique() >= MIN_SUBJECTS
    return by_name or _holds_emails(cells)


def _holds_emails(cells: pd.Series) -> bool:
    if cells.dtype.kind not in "OSU":
        return False
    filled = as_value_text(cells.iloc[:: len(cells) // 1_000 + 1]).dropna()
    return bool(filled.str.contains(EMAIL).mean() > 0.5)


def people_of(table: pd.DataFrame, group: Array) -> pd.Series:
    """Number the person of each row, by its group or by a column that implies fewer people."""
    for _, cells in table.items():
        with suppress(InputError):  # Binary data in a column that is not read.
            if identifies_people(cells) and _has_few_rows_each(cells):
                found = group_numbers(as_value_text(cells).to_numpy(object), len(cells))
                group = min(group, found, key=count_people)
    return pd.Series(group, table.index)


def identifies_subjects(cells: pd.Series, y: Array) -> bool:
    """Whether a column seems to say which patient, say, each of several rows belongs to.

    Either its name says so, or the rows of each value share a label while neighbouring values
    have unrelated labels, which a measurement's would not.
    """
    if _is_measured(cells):
        return False
    codes, distinct = pd.factorize(cells if cells.dtype.kind in "biuf" else as_value_text(cells))
    known = codes >= 0
    if len(distinct) < MIN_SUBJECTS or not 1.2 <= known.sum() / len(distinct) <= MAX_ROWS_EACH:
        return False
    if _is_named(_ID, cells) or _holds_emails(cells):
        return True
    labels = pd.Series(y[known]).groupby(codes[known])
    by_chance = 1 - np.square(pd.Series(y).value_counts(normalize=True)).sum()
    if labels.nunique().max() > 1 or by_chance * (known.sum() - len(distinct)) < MIN_SUBJECTS:
        return False
    values = ParsedNumbers(pd.Series(distinct)).tentative[labels.first().index]
    in_order = labels.first().to_numpy()[np.argsort(values.to_numpy())]
    return bool(values.notna().all() and (np.diff(in_order) != 0).mean() > by_chance / 2)
