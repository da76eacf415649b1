"""Domains that are periods, and several test domains."""

import numpy as np
import pandas as pd
import pytest

from cmbrl import InputError
from cmbrl.inputs.arguments import as_dataset
from cmbrl.inputs.periods import in_time_order
from cmbrl.inputs.prepare import prepare
from tests.support import quick


def prepared(domains, **data):
    params, x = quick({"data": data}), np.random.default_rng(0).normal(size=(len(domains), 2))
    return prepare(as_dataset(x, x[:, 0], domains, None, params.data), params)


@pytest.mark.parametrize(
    "order",
    [
        ["-1", "1.25", "1.5", "10"],
        ["wave 2", "Wave 10"],
        ["2020.1", "2020.2", "2020.10"],
        ["31.12.2019", "01.02.2020", "15.2.2020"],
        ["12/31/2019", "1/2/2020"],
        ["Q4 2016", "Q1 2017"],
        ["12/2016", "2/2017"],
        ["December 2016", "Feb 2017", "Apr 2017"],
        ["jan", "feb", "apr"],
    ],
)
def test_periods_are_put_in_the_order_of_time(order):
    assert in_time_order(order[::-1]) == order


@pytest.mark.parametrize(
    "names", [["spring", "autumn"], ["Dec-16", "Jan-17"], ["Q4-16", "Q1-17"], ["1/2/20", "2/1/20"]]
)
def test_an_unclear_order_is_refused(names):
    with pytest.raises(InputError, match=r"unclear|two digits|month first"):
        in_time_order(names)


def test_dates_are_cut_into_periods():
    dates = pd.date_range("2020-01-01", "2021-12-31")
    assert prepared(dates).training.domains[3:5] == ["2020-Q4", "2021-Q1"]
    assert prepared(dates.strftime("%d.%m.%Y"), period="year").training.domains == ["2020", "2021"]
    assert prepared(dates[:9], period="week").training.domains == ["2020-W01", "2020-W02"]
    assert len(prepared(dates[:5].repeat(9), time_ordered=True).training.domains) == 5
    with pytest.raises(InputError, match="must be dates"):
        prepared(["a", "b"] * 9, period="year")


def test_several_domains_are_left_out_together():
    found = prepared(list("abcd") * 9, test_domain=["D", "b"])
    assert (found.training.domains, found.test.domains) == (["a", "c"], ["b", "d"])


def test_training_has_no_period_after_a_test_domain():
    periods = np.arange(140) % 7 + 7
    found = prepared(periods, test_domain=["13", "11"], time_ordered=True)
    assert (found.training.domains, found.test.domains) == (["7", "8", "9", "10"], ["11", "13"])
    assert "Skipped 20 rows of periods after a test domain." in found.summary.notes
    assert "The periods were taken in the order 7, 8, 9, 10, 11, 12, 13." in found.summary.notes
    with pytest.raises(InputError, match="No period comes before"):
        prepared(periods, test_domain="7", time_ordered=True)
