"""Tell a column of batches, which follow each other in time, from one of subgroups."""

from contextlib import suppress

import pandas as pd

from cmbrl.errors import InputError
from cmbrl.inputs.periods import as_days, in_time_order
from cmbrl.inputs.subgroups import subgroups_of
from cmbrl.inputs.tables.dates import MONTHS
from cmbrl.inputs.tables.numbers import TableSpelling
from cmbrl.model.trained import Model
from cmbrl.utils import limits


def grouped(table: pd.DataFrame, model: Model) -> pd.DataFrame:
    """Turn columns of text into categories. Those of batches are `ordered`.

    Batches are dates, or else months or numbered names in a column that training did not know as
    an input or as unordered domains.
    """
    data, spelling = model.params.data, TableSpelling(table)
    known = {field.name for field in model.preprocessing.reader.fields}
    known |= set() if data.time_ordered else {data.domain or ""}
    found = {}
    for name in table:
        cells = table[name].mask(table[name] == "")
        names = cells.dropna().drop_duplicates()
        if as_days(cells) is not None:
            found[name] = subgroups_of(cells, spelling).as_ordered()
        elif name not in known and len(names) <= limits.DOMAINS and _are_counted(names):
            with suppress(InputError):  # Their order is unclear.
                found[name] = pd.Categorical(cells, in_time_order(names), ordered=True)
        if name not in found:
            found[name] = subgroups_of(cells, spelling, name in data.categorical).as_unordered()
    return pd.DataFrame(found)


def _are_counted(names: pd.Series) -> bool:
    """Two values, as 0 and 1, a fraction, or a bound such as 65+ stand for subgroups."""
    counted = names.str.contains("[0-9]") | names.str.casefold().isin(list(MONTHS))
    measured = names.str.contains(r"[<>+]|^-?[0-9]{0,3}[.,][0-9]+$")
    return len(names) > 2 and bool(counted.all() and not measured.any())
