"""A row in is a row out, and its prediction depends on nothing but that row."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from cmbrl import CMBRLClassifier, InputError, load
from tests.support import QUICK, hospital_table, mixed_table, predicted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It reads every column."""
    x, y, params = mixed_table(300, 0)
    model = CMBRLClassifier("linear", params=params, random_state=0).fit(x, y)
    model.save(folder := tmp_path_factory.mktemp("model"))
    assert set(model.feature_names_in_) == {
        name.split()[0].strip(":") for name in model.latent_names_
    }
    return model, folder


@pytest.mark.parametrize("seed", range(8))
def test_a_prediction_depends_neither_on_other_rows_nor_on_the_way_it_came(model, seed, tmp_path):
    (model, folder), rng = model, np.random.default_rng(seed)
    table = mixed_table(40, seed + 1)[0]
    table = table.mask(rng.random(table.shape) < 0.1)
    picked = rng.choice(40, rng.choice([1, 2, 9]))
    wanted, part = model.predict_proba(table)[picked], table.iloc[picked]
    arrow = pa.Table.from_pandas(part.iloc[:, ::-1], preserve_index=False)
    for x in (part, part.to_numpy(), part.to_numpy().tolist(), arrow, pl.from_arrow(arrow)):
        np.testing.assert_allclose(model.predict_proba(x), wanted, atol=1e-6)
    part.to_csv(tmp_path / "t.csv", index=False)
    part.to_csv(tmp_path / "t.tsv.gz", index=False, sep="\t")
    part.to_csv(tmp_path / "t.txt", index=False, sep=";", decimal=",")
    part.to_parquet(tmp_path / "t.parquet")
    for file in list(tmp_path.iterdir()):
        np.testing.assert_allclose(predicted(folder, file).iloc[:, 1:], wanted, atol=1e-6)


@pytest.mark.parametrize(
    "frame",
    [pa.Table.from_pandas, pl.from_pandas, lambda x: x.convert_dtypes(dtype_backend="pyarrow")],
)
def test_other_frames_train_as_pandas_does(frame, model):
    x, y, params = mixed_table(300, 0)
    other = CMBRLClassifier("linear", params=params, random_state=0).fit(frame(x), pa.array(y))
    np.testing.assert_array_equal(other.predict_proba(x), model[0].predict_proba(x))


@pytest.fixture(scope="module")
def of_age(tmp_path_factory):
    table, params = hospital_table(), QUICK | {"blanket.lenient": False}
    model = CMBRLClassifier(params=params, random_state=0)
    model.fit(table[["age", "dose", "visit"]], table["age"] > 55, table["hospital"])
    model.save(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.mark.parametrize(
    ("text", "old"),
    [
        ("age,dose,b\n80,1,2\n,,\n\n  \n30,1,2\n\n80,,\n,,\n", [True, None, False, True, None]),
        ("age,dose,b\n80,1,2\nage,dose,b\nTotal,,\n", [True, None, None]),
        ("Title\n\nage,x\n80,1\n", [True]),
        ('age\n80\n""\n\n30\n', [True, None, False]),
        ("visit,age\nno date,80\n", [True]),
    ],
)
def test_only_blank_lines_are_skipped_and_unused_columns_are_not_needed(
    text, old, of_age, tmp_path
):
    (tmp_path / "new.csv").write_text(text)
    found = predicted(of_age, tmp_path / "new.csv")["probability_True"]
    at_80, at_30 = load(of_age).predict_proba(pd.DataFrame({"age": [80, 30]}))[:, 1]
    near = [abs(found - p) < 1e-6 for p in (at_80, at_30)]
    assert np.select(near, [True, False], None).tolist() == old


def test_an_empty_row_of_a_workbook_keeps_its_place(of_age, tmp_path):
    pd.DataFrame({"age": [80, None, 30]}).to_excel(tmp_path / "new.xlsx", index=False)
    found = predicted(of_age, tmp_path / "new.xlsx")["prediction"]
    assert (len(found), found[0], found[2]) == (3, True, False)


def test_the_command_names_a_column_of_unknown_categories(model, tmp_path, capsys):
    mixed_table(9, 1)[0].assign(pain="?!").to_csv(tmp_path / "new.csv", index=False)
    with pytest.warns(UserWarning, match="column 'pain', most categories are unknown"):
        model[0].predict(pd.read_csv(tmp_path / "new.csv", dtype=str))
    predicted(model[1], tmp_path / "new.csv")
    assert "warning: In column 'pain', most categories" in capsys.readouterr().err


def test_an_array_of_another_width_is_refused(model):
    with pytest.raises(InputError, match="needs a table with the columns 'age'"):
        model[0].predict(np.zeros((2, 3)))
