"""Turn a column into a few subgroups, which are scored apart. No model reads them."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.names import Names
from cmbrl.inputs.periods import MAX_PERIODS, as_days, category_order, fitting_unit, period_names
from cmbrl.inputs.tables.numbers import FEW_VALUES, TableSpelling
from cmbrl.inputs.tables.values import read_values
from cmbrl.utils import limits

RANGES = 4
EMPTY = "(missing)"


def subgroups_in(table: pd.DataFrame, by: Sequence[str], codes: Sequence[str] = ()) -> pd.DataFrame:
    """Cut the columns that `by` names into subgroups. The numbers of `codes` are mere names."""
    table = table.rename(columns=str)
    columns, spelling = Names("column", table.columns), TableSpelling(table)
    coded = set(map(columns.get, codes))
    names = map(columns.find, by)
    return pd.DataFrame({n: subgroups_of(table[n], spelling, n in coded) for n in names})


def subgroups_of(cells: pd.Series, spelling: TableSpelling, codes: bool = False) -> pd.Categorical:
    """Name each row's subgroup. The categories are in the order in which to list them.

    Many numbers are cut at their quartiles, and many dates into periods. An ordered Categorical
    stays as it is.
    """
    if order := category_order(cells):
        found = pd.Categorical(cells.astype(object).map(str, na_action="ignore"), order)
    elif (days := as_days(cells)) is not None:
        few = pd.Series(np.floor(days)).nunique() <= MAX_PERIODS
        found = pd.Categorical(period_names(days, "day" if few else fitting_unit(days)))
    elif (values := read_values(cells, spelling, [], codes)).dtype.kind != "f":
        found = pd.Categorical(pd.Series(values, dtype=object).map(str, na_action="ignore"))
    elif pd.Series(values).nunique() > FEW_VALUES and not _are_years(values):
        found = _ranges(values)
    else:
        found = pd.Categorical(values).rename_categories(_spelt)
    cure = "Choose a column with fewer values."
    limits.refuse_above(limits.DOMAINS, len(found.categories), f"subgroups of {cells.name!r}", cure)
    return found.add_categories(EMPTY).fillna(EMPTY).remove_unused_categories()


def _are_years(values: Array) -> bool:
    known = np.unique(values[~np.isnan(values)])
    return len(known) <= MAX_PERIODS and bool(np.isin(known, np.arange(1900, 2100)).all())


def _ranges(values: Array) -> pd.Categorical:
    """The edges are rounded to a tenth of the middle rows' spread, or finer."""
    quantiles = np.nanquantile(values, np.arange(1, RANGES) / RANGES)
    spread = np.ptp(quantiles) or np.nanstd(values)
    edges = np.unique(quantiles.round(1 - int(np.floor(np.log10(spread)))))
    edges = edges[edges < np.nanmax(values)] if edges[0] < np.nanmax(values) else edges[:1]
    spelt = [*map(_spelt, edges)]
    between = [f"over {low}, up to {high}" for low, high in pairwise(spelt)]
    names = [f"up to {spelt[0]}", *between, f"over {spelt[-1]}"]
    return pd.cut(values, [-np.inf, *edges, np.inf], labels=names)


def _spelt(number: float) -> str:
    return f"{number:.15g}"
