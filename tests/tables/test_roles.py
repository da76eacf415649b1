"""Columns that are no features: weights, subgroups and nuisances."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from cmbrl import CMBRLRegressor, InputError
from cmbrl.datasets.sources import load_dataset
from cmbrl.inputs.arguments import as_dataset
from cmbrl.inputs.prepare import prepare
from cmbrl.params.schema import DataParams
from tests.support import quick

ROWS = np.arange(60)
TABLE = pd.DataFrame(
    {
        "age": 20 + ROWS * 7 % 60,
        "dose": ROWS % 7 / 2,
        "site": ROWS % 3,
        "w": 1 + ROWS % 2 / 2,
        "y": ROWS / 4,
    }
)
X, Y = TABLE[["age", "dose"]], TABLE["y"]


def loaded(folder, table=TABLE, by=(), csv=None, **data):
    table.to_csv(folder / "t.csv", index=False, **(csv or {}))
    data = {"source": str(folder / "t.csv"), "target": "y", "domain": "site"} | data
    params = quick({"data": data, "evaluation.by": by})
    return load_dataset(params.data, 0, params.evaluation.by), params


def test_weights_are_no_feature_and_have_mean_one_in_the_seen_rows(tmp_path):
    table = TABLE.assign(w=TABLE["w"] * np.where(TABLE["site"] == 2, 100, 1))
    european = {"sep": ";", "decimal": ","}
    found = prepare(*loaded(tmp_path, table, csv=european, weight="W", test_domain="2"))
    seen = found.training.joined(found.validation)
    assert found.preprocessing.reader.given_names == ["age", "dose"]
    assert seen.weight.tolist() == pytest.approx(TABLE["w"][seen.origin.numpy()] / 1.25)


@pytest.mark.parametrize(
    ("value", "cause"),
    [(-1, "negative"), (None, "missing"), (np.inf, "infinite"), ("heavy", "not a number")],
)
def test_a_bad_weight_is_refused_by_its_place(tmp_path, value, cause):
    weights = [1, 2, 3, value, *[1] * 56]
    with pytest.raises(InputError, match=f"sample_weight is {cause} in row 3"):
        as_dataset(X, Y, None, None, DataParams(), weights)
    with pytest.raises(InputError, match=f"line 5.*{cause}|{cause} in line 5"):
        loaded(tmp_path, TABLE.assign(w=weights), weight="w")


@pytest.mark.parametrize(
    ("argument", "values", "message"),
    [
        ("sample_weight", 0 * ROWS, "zero in every row"),
        ("sample_weight", [1, 2], "60 rows, and sample_weight 2"),
        ("sample_weight", TABLE["w"][::-1], "another order"),
        ("nuisance", [1, 2], "60 rows, and nuisance 2"),
        ("nuisance", TABLE[["w"]][::-1], "another order"),
        ("nuisance", "age", "a value for each row"),
    ],
)
def test_an_argument_that_does_not_fit_the_rows_is_refused(argument, values, message):
    with pytest.raises(InputError, match=message):
        as_dataset(X, Y, None, None, DataParams(), **{argument: values})


@pytest.mark.filterwarnings("ignore:Skipped 20 rows of weight zero")
def test_only_the_ratios_of_weights_matter_and_zero_leaves_a_row_out():
    def predicted(rows, weights):
        model = CMBRLRegressor("linear", random_state=0)
        return model.fit(X[rows], Y[rows] ** 2, sample_weight=weights).predict(X).tolist()

    assert predicted(ROWS >= 0, 7 * (ROWS < 40)) == predicted(ROWS < 40, None)
    assert predicted(ROWS >= 0, 1 + ROWS) == predicted(ROWS >= 0, 1e300 * (1 + ROWS))
    assert predicted(ROWS >= 0, 1 + ROWS) != predicted(ROWS >= 0, None)


def test_subgroups_come_from_features_the_domain_and_dropped_columns(tmp_path):
    table = TABLE.assign(y=Y.mask(ROWS == 0), dose=TABLE["dose"].mask(ROWS == 1))
    found = prepare(*loaded(tmp_path, table, ["age", "site", "Dose"], drop=["dose"]))
    subgroups, order = found.summary.subgroups, found.summary.subgroup_order
    assert found.preprocessing.reader.given_names == ["age", "w"]
    assert order["age"] == ["up to 36", "over 36, up to 50", "over 50, up to 64", "over 64"]
    assert subgroups["age"][1:3] == order["age"][:2]
    assert subgroups["site"][:3] == ["1", "2", "0"]
    assert subgroups["dose"][:3] == ["(missing)", "1", "1.5"]


def test_a_nuisance_column_is_no_feature_and_is_read_as_it_is_spelt(tmp_path):
    table = TABLE.assign(
        heat=["1,5", "#DIV/0!", "n/a", " 2,25 "] + ["1,5", ""] * 28,
        lamp=["On", "On", "on", ""] * 15,
        unit=ROWS % 4,
    )
    names = ["heat", "lamp", "unit", "z3", "z1@a1b2c3"]
    dataset, params = loaded(tmp_path, table, nuisance=names, categorical=["unit"])
    assert dataset.nuisance.dtypes.to_dict() == {"heat": float, "lamp": object, "unit": object}
    known = dataset.subset(np.array([3, 2])).nuisance.fillna(-1).to_dict("list")
    assert known == {"heat": [2.25, -1], "lamp": [-1, "On"], "unit": [3, 2]}
    assert prepare(dataset, params).preprocessing.reader.given_names == ["age", "dose", "w"]
    for name, message in (
        ("heet", "Did you mean 'heat'"),
        ("y", "two parts"),
        ("n.csv", "no file"),
    ):
        with pytest.raises(InputError, match=message):
            loaded(tmp_path, table, nuisance=[name])


def test_the_argument_nuisance_takes_numbers_and_categories_with_gaps():
    def read(values, **data):
        return as_dataset(X, Y, None, None, DataParams(**data), nuisance=values).nuisance[:2]

    assert read([0.5, None] * 30).equals(pd.DataFrame({"nuisance": [0.5, np.nan]}))
    both = read(pd.DataFrame({"a": pd.Categorical([1, 2] * 30), "b": ["x", None] * 30}))
    assert both.equals(pd.DataFrame({"a": [1, 2], "b": ["x", np.nan]}, dtype=object))
    assert list(read(TABLE["w"], nuisance=("dose",))) == ["dose", "w"]


def test_an_npz_gives_weights_subgroups_and_a_nuisance(tmp_path):
    np.savez(tmp_path / "t.npz", x=X, y=Y, domain=ROWS % 3, w=ROWS % 2, heat=ROWS / 2)
    params = DataParams(str(tmp_path / "t.npz"), weight="w", nuisance=("heat", "z2"))
    dataset = load_dataset(params, 0, ["domain"])
    assert dataset.nuisance["heat"].tolist() == (ROWS[1::2] / 2).tolist()
    assert dataset.subgroups["domain"].tolist()[:2] == ["1", "0"]


@pytest.fixture
def with_file(tmp_path):
    for name in ("cat/1", "cat/2", "dog/1"):
        (path := tmp_path / "images" / "day" / f"{name}.png").parent.mkdir(0o777, True, True)
        Image.new("L", (2, 2)).save(path)

    def read(text):
        (file := tmp_path / "marks.csv").write_text(text)
        return load_dataset(DataParams(str(tmp_path / "images"), nuisance=(str(file),)), 0).nuisance

    return read


@pytest.mark.parametrize("start", ["day/", "images/day/", ".\\images\\day\\", "{}/images/day/"])
def test_a_file_gives_a_nuisance_to_some_images(with_file, tmp_path, start):
    start = start.format(tmp_path)
    lines = ["mark;file;size", *[f"yes;{start}dog/1.png;0,5"] * 2, f"no;{start}cat/1.png;"]
    found = with_file("\n".join(lines)).fillna(-1).to_dict("list")
    assert found == {"mark": ["no", -1, "yes"], "size": [-1, -1, 0.5]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,m\nday/cat/1.png,a\nday/cat/9.png,b", "line 3, 'day/cat/9.png'.* not among"),
        ("path,m\nday/cat/1.png,a\nday\\cat\\1.png,b", "two values to the image 'day/cat/1.png'"),
        ("day/cat/1.png,a\nday/cat/2.png,b", "names its columns"),
        ("path\nday/cat/1.png", "a column of their values"),
    ],
)
def test_a_file_that_does_not_fit_the_images_is_refused(with_file, text, message):
    with pytest.raises(InputError, match=message):
        with_file(text)
