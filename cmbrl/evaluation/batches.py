"""Tell a column of batches, which follow each other in time, from one of subgroups."""

import re
from contextlib import suppress

import pandas as pd

from cmbrl.errors import InputError
from cmbrl.inputs.chronology import month_of
from cmbrl.inputs.periods import as_days, category_order, in_time_order
from cmbrl.inputs.subgroups import subgroups_of
from cmbrl.inputs.tables.numbers import TableSpelling
from cmbrl.model.trained import Model
from cmbrl.utils import limits

TIME_WORDS = re.compile(
    r"(?<![a-z])(?:(?:year|quarter|month|week|day|hour|date|time|period|batch|wave|round|visit)"
    r"(?:e?s)?|yr|qtr|wk)(?![a-z])|(?<![a-z])[qw][0-9]|[0-9]q[0-9]|(?<![0-9])(?:19|20)[0-9]{2}$",
    re.IGNORECASE,
)


def grouped(table: pd.DataFrame, model: Model) -> pd.DataFrame:
    """Turn columns of text into categories. Those of batches are `ordered`.

    Batches are dates. Or else they are names that speak of time and have a certain order, in a
    column that training did not know as an input or as unordered domains.
    """
    data, spelling = model.params.data, TableSpelling(table)
    known = {field.name for field in model.preprocessing.reader.fields}
    known |= set() if data.time_ordered else {data.domain or ""}
    found = {}
    for name in table:
        order, cells = category_order(table[name]), table[name].astype("str")
        cells = cells.mask(table[name].isna() | (cells == ""))
        names = cells.dropna().drop_duplicates()
        may_be_timed = name not in known and len(names) <= limits.DOMAINS
        if as_days(cells) is not None:
            found[name] = subgroups_of(cells, spelling).as_ordered()
        elif may_be_timed and (name == data.domain or _speak_of_time(name, names)):
            with suppress(InputError):  # Their order is unclear.
                found[name] = pd.Categorical(cells, in_time_order(names, order), ordered=True)
        if name not in found:
            values = table[name] if order else cells
            found[name] = subgroups_of(values, spelling, name in data.categorical).as_unordered()
    return pd.DataFrame(found)


def _speak_of_time(column: str, names: pd.Series) -> bool:
    """`week 12` and `Sep` do. `ward 12` does not, and nor do 0 and 1, 2.5 or `65+ years`."""
    if len(names) < 3 or names.str.contains(r"[<>+]|^-?[0-9]{0,3}[.,][0-9]+$").any():
        return False
    return bool(TIME_WORDS.search(column)) or all(
        TIME_WORDS.search(name) or any(map(month_of, re.findall(r"[^\W\d_]+", name)))
        for name in names
    )
