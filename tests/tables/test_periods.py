"""Domains that are periods, and several test domains."""

import numpy as np
import pandas as pd
import pytest

from cmbrl import InputError
from cmbrl.datasets.sources import load_dataset
from cmbrl.inputs.arguments import as_dataset
from cmbrl.inputs.hashing import digest_of
from cmbrl.inputs.new_rows import open_with_columns
from cmbrl.inputs.periods import category_order, in_time_order
from cmbrl.inputs.prepare import prepare
from cmbrl.inputs.roles import subgroups_in
from cmbrl.inputs.tables.reader import TableReader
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
        ["Sep", "Oct", "Nov", "Dec", "Jan", "Feb"],
        ["11/22", "12/22", "01/23"],
        ["22-11", "22-12", "23-01"],
        ["11.22", "12.22", "01.23"],
        ["09/99", "12/99", "03/00"],
        ["11.2022", "12.2022", "01.2023"],
        ["112022", "122022", "12023"],
        ["202211", "202212", "202301"],
        ["2022.2", "2022.11", "2023.1"],
        ["2020.25", "2020.5", "2020.75", "2021"],
        ["Dec-16", "Jan-17"],
        ["Q4-16", "Q1-17"],
        ["4Q02", "1Q03", "4Q03"],
        ["22Q4", "23Q1", "23Q3"],
        ["Q4 FY22", "Q1 FY23"],
        ["Y1Q3", "Y1Q4", "Y2Q1"],
        ["2H22", "1H23"],
        ["W51-23", "W52-23", "W01-24", "W09-24"],
        ["2020-W53", "2021-W01"],
        ["98/99", "99/00", "00/01"],
        ["2019-20", "2020-21"],
        ["Mai 2023", "Okt 2023", "Dez 2023", "März 2024"],
        ["août 2023", "déc. 2023", "févr. 2024"],
        ["28 de abril de 2023", "3 de dic de 2023", "1 de enero de 2024"],
        ["2023年2月", "2023年10月"],
        ["baseline", "2 weeks", "6 months", "1 year", "18 months", "2.5 years"],
        ["Baseline", "M6", "M12"],
        ["day -7", "day 0", "day 3"],
        ["week 1", "week 4", "week 12", "week 52"],
        ["1st wave", "2nd wave", "10th wave"],
        ["phase IV", "phase V", "phase IX"],
        ["a", "b", "c"],
        ["0-6 months", "6-12 months", "12-18 months"],
    ],
)
def test_periods_are_put_in_the_order_of_time(order):
    for given in (order, order[::-1], sorted(order)):
        assert in_time_order(given) == order


@pytest.mark.parametrize(
    "names",
    [
        ["spring", "autumn"],
        ["Spring 2023", "Fall 2023"],
        ["early", "mid", "late"],
        ["pre", "post"],
        ["S", "F"],
        ["1/2/20", "2/1/20"],
        ["Mar 10", "Mar 17", "Apr 10"],
        ["Nov 15", "Dec 15", "Jan 15"],
        ["12/29", "12/30", "01/01"],
        ["1122", "1222", "0123"],
        ["30122022", "31122022", "01012023"],
        ["Q3", "Q4", "Q1"],
        ["W51", "W52", "W01"],
        ["11", "12", "1", "2"],
        ["FY98", "FY99", "FY00"],
        ["Apr FY2023", "Jan FY2023"],
        ["Jan", "Jun", "Dec", "Mar", "Sep"],
        ["2 years ago", "1 year ago"],
        ["S1E10", "S2E01"],
        ["11 am", "1 pm"],
        ["1.8", "1.9", "1.10"],
        ["t-2", "t-1"],
        ["D-3", "D0", "D7"],
        ["day -7", "baseline", "day 7"],
        ["12 months", "1 year"],
        ["screening 2", "follow-up 1"],
        ["day 8 cycle 1", "day 1 cycle 2"],
    ],
)
def test_an_unclear_order_is_refused(names):
    with pytest.raises(InputError, match=r"unclear|two digits|month first"):
        in_time_order(names)


def test_twelve_months_start_where_the_rows_do():
    months = list(pd.date_range("2022-07", periods=12, freq="MS").strftime("%b"))
    found = prepared(np.repeat(months, 9), test_domain="Mar", time_ordered=True)
    assert found.training.domains == months[:8]
    with pytest.raises(InputError, match=r"unclear.*ordered=True"):
        in_time_order(sorted(months))


@pytest.mark.parametrize("wrap", [lambda column: column, pd.Series, pd.DataFrame])
@pytest.mark.parametrize("names", [["early", "mid", "late", "last"], [11, 12, 1, 2]])
def test_an_ordered_categorical_gives_the_order(names, wrap):
    periods = pd.Categorical.from_codes(3 - np.arange(80) % 4, names, ordered=True)
    found = prepared(wrap(periods), test_domain=str(names[2]), time_ordered=True)
    assert found.training.domains == [str(name) for name in names[:2]]


def test_a_parquet_file_keeps_its_order(tmp_path):
    path, names = tmp_path / "rows.parquet", ["early", "mid", "late"]

    def written(order):
        when = pd.Categorical(["late", None, "early", "mid"] * 5, order, ordered=True)
        pd.DataFrame({"x0": np.arange(20.0), "y": [0, 1] * 10, "when": when}).to_parquet(path)
        data = {"source": str(path), "target": "y", "domain": "when", "time_ordered": True}
        return load_dataset(quick({"data": data}).data, 0)

    backwards, dataset = written(names[::-1]), written(names)
    assert list(dataset.periods) == names
    assert digest_of(dataset) != digest_of(backwards)
    cells = open_with_columns(path, TableReader(["x0"]), None, ["when"])[1]
    assert list(category_order(cells["when"])) == names
    assert list(subgroups_in(cells, ["when"])["when"].cat.categories) == [*names, "(missing)"]


def test_stray_dates_do_not_choose_the_length_of_a_period():
    year = pd.date_range("2023-01-01", "2023-12-31")
    stray = pd.to_datetime(["1900-01-01", "1970-01-01", "2003-05-06", "2013-02-01", "2032-04-04"])
    found = prepared(year.append(stray), test_domain="2023-12", time_ordered=True)
    assert found.training.domains[-11:] == [f"2023-{month:02}" for month in range(1, 12)]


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
