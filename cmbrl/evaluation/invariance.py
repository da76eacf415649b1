"""The invariance check's result for another model's predictions, domain by domain."""

from dataclasses import dataclass

import pandas as pd

from cmbrl.shortcuts.slopes import compare_slopes
from cmbrl.utils.rows import Rows


@dataclass(frozen=True, eq=False)
class Invariance:
    """The result of `check_invariance`.

    Attributes
    ----------
    p_value : float
        Small if the label follows the prediction differently in different domains.
    statistic : float
        Chi-squared, with `degrees` degrees of freedom, if it does not.
    degrees : int
        One less than the number of slopes that were compared.
    domains : pandas.DataFrame
        A row for each domain: its `rows`, its `groups`, whether it was `tested`, and the `slope`
        of the label on the prediction. A calibrated model has the slope 1. Domains with under
        ten rows, or groups, outside their largest class are pooled, and share a slope.
    """

    p_value: float
    statistic: float
    degrees: int
    domains: pd.DataFrame


def invariance_of(rows: Rows) -> Invariance | None:
    """Run the check on rows whose x holds the outputs. None if it cannot run."""
    if (check := compare_slopes(rows.x, rows)) is None:
        return None
    domain = pd.Index(rows.domains, name="domain")[rows.u.numpy()]
    table = pd.Series(rows.group.numpy()).groupby(domain).agg(rows="size", groups="nunique")
    table = table.assign(tested=table.index.isin(list(check.slopes)), slope=pd.Series(check.slopes))
    return Invariance(check.p_value, check.statistic, check.degrees, table)
