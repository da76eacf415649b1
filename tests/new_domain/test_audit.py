import logging
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cmbrl import CMBRLClassifier, CMBRLRegressor, InputError, load
from cmbrl.audit.new_rows import NewRows
from cmbrl.flows.cli import main
from cmbrl.model.trained import Model
from cmbrl.serving import predictor_of
from tests.new_domain.cases import clinic_model, patients, shortcut_model, with_shortcut
from tests.support import notes_of

RELEASE = Path(__file__).parents[1] / "releases/v1"
FAULTS = {
    "mmol/L": ("chol", lambda c: c / 38.67, "unit or scale"),
    "mmol/L in 70%": ("chol", lambda c: c.where(c.index % 10 < 3, c / 38.67), "unit or scale"),
    "mmol/L in 10%": ("chol", lambda c: c.where(c.index % 10 > 0, c / 38.67), "out of range"),
    "all zero": ("chol", lambda c: 0 * c, "code for missing"),
    "one typing error": ("chol", lambda c: c.mask(c.index == 7, 100 * c), "out of range"),
    "months": ("age", lambda c: c * 12, "unit or scale"),
    "-999": ("chol", lambda c: c.mask(c.index % 5 == 0, -999), "code for missing"),
    "zeros": ("chol", lambda c: c.mask(c.index % 3 == 0, 0), "code for missing"),
    "empty": ("age", lambda c: c * np.nan, "empty"),
    "empty category": ("sex", lambda c: c.mask(c.notna()), "empty"),
    "recoded": ("sex", lambda c: c.replace("male", "M"), "unknown categories"),
    "words": ("chol", lambda c: c.astype(str).mask(c > 240, "high"), "unknown categories"),
    "typing": ("age", lambda c: c.mask(c.index % 20 == 0, c + 500), "out of range"),
}


def severe(model, x):
    return model.audit(x).query("severity == 'high'")[["column", "problem"]].to_numpy().tolist()


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_cause(name):
    (column, change, problem), x = FAULTS[name], patients(300, 9)[0]
    assert severe(clinic_model(), x.assign(**{column: change(x[column])})) == [[column, problem]]


@cache
def laboratory():
    """Columns of many shapes, which all matter. One site writes 0 for a quarter of `gappy`."""
    rng, rows = np.random.default_rng(0), 3_000
    site = np.arange(rows) % 3
    x = pd.DataFrame(
        {
            "systolic": rng.normal(130, 20, rows),
            "glucose": rng.normal(110, 20, rows),
            "skewed": rng.lognormal(0, 1, rows),
            "centred": rng.normal(size=rows),
            "flag": 1 * (rng.random(rows) < 0.4),
            "gappy": rng.normal(240, 45, rows) * ((site > 0) | (rng.random(rows) > 0.25)),
        }
    )
    y = ((x - x.mean()) / x.std()).sum(axis=1) + rng.normal(size=rows)
    return CMBRLRegressor("linear", random_state=0).fit(x, y, site), x[:500]


@pytest.mark.parametrize("column", ["systolic", "skewed", "centred", "flag", "gappy"])
def test_a_column_of_any_shape_that_is_zero_or_partly_too_small_is_severe(column):
    model, x = laboratory()
    assert severe(model, x.assign(**{column: 0})) == [[column, "code for missing"]]
    broken = x.assign(**{column: x[column].where(x.index % 10 < 3, x[column] / 38)})
    assert severe(model, broken) == [[column, "unit or scale"]]
    assert f"{column!r}, unit or scale" in notes_of(lambda: model.predict(broken))


@pytest.mark.parametrize("other", ["glucose", "skewed"])
def test_swapped_columns_are_named_even_if_their_values_overlap(other):
    model, x = laboratory()
    swapped = x.rename(columns={"systolic": other, other: "systolic"})
    assert sorted(severe(model, swapped)) == [[other, "swapped"], ["systolic", "swapped"]]
    assert "'systolic', swapped" in notes_of(lambda: model.predict(swapped))


@pytest.mark.parametrize("rows", [1, 25_000])
def test_a_row_without_any_value_is_named(rows):
    x = patients(rows, 9)[0]
    x.loc[rows - 1] = np.nan
    assert severe(clinic_model(), x) == [["all inputs", "empty row"]]
    assert f"counting from 0: {rows - 1}." in notes_of(lambda: clinic_model().predict(x))


def test_a_column_of_which_the_model_reads_a_part_is_not_called_absent(tmp_path):
    x = patients(300, 9)[0]
    x["ward"] = np.resize(list("abcdefghijkl"), 300)
    model = CMBRLRegressor("linear", random_state=0).fit(x, 1.0 * (x["ward"] == "a"))
    model.save(tmp_path)
    preprocessing = Model.load(tmp_path).preprocessing
    ward = next(field for field in preprocessing.reader.fields if field.name == "ward")
    assert NewRows.of_columns(preprocessing, x, "cpu", ward.columns[:1]).has(ward.columns)
    assert notes_of(lambda: model.predict(x)) == ""
    assert "'ward', empty" in notes_of(lambda: model.predict(x.assign(ward=None)))


def test_a_scaled_value_that_is_spelt_like_a_code_is_not_taken_for_one():
    x = patients(3_000, 9, older=10)[0]
    assert (12 * x["age"] == 888).sum() > 50
    assert severe(clinic_model(), x.assign(age=12 * x["age"])) == [["age", "unit or scale"]]


def test_the_rows_with_a_code_are_counted_and_one_is_enough():
    x = patients(300, 9)[0]
    x.loc[:59, "chol"] = 9999
    assert clinic_model().audit(x)["rows"].tolist() == [60]
    assert severe(clinic_model(), x[:1]) == [["chol", "code for missing"]]


@pytest.mark.parametrize("rows", [1, 10, 2_000])
def test_an_ordinary_new_site_raises_no_alarm(rows):
    for seed in range(10, 20):
        x = patients(rows, seed, older=seed - 15)[0]
        assert severe(clinic_model(), x) == []
        assert notes_of(lambda x=x: clinic_model().predict(x)) == ""


def test_a_fault_in_a_column_that_hardly_matters_or_is_not_read_is_mild():
    found = clinic_model().audit(patients(300, 9)[0].assign(noise=np.nan))
    assert found[["column", "problem", "severity"]].to_numpy().tolist() == [
        ["noise", "empty", "low"]
    ]
    x, _ = with_shortcut(np.ones(90), 2, 5)
    (found,) = shortcut_model(2).audit(x.assign(s=1_000 * x["s"])).itertuples()
    assert (found.problem, found.severity) == ("unit or scale", "low")
    assert "does not affect this model" in found.evidence


def test_a_gap_that_a_training_domain_had_too_is_mild():
    (x, y), site = patients(900, 0), np.arange(900) % 3
    model = CMBRLClassifier("linear", random_state=0).fit(
        x.assign(chol=x["chol"].mask(site == 0)), y, site
    )
    assert model.audit(x.assign(chol=np.nan))["severity"].tolist() == ["low"]


def test_an_absent_column_is_a_finding_and_another_table_an_error():
    x = patients(50, 9)[0]
    assert severe(clinic_model(), x.drop(columns="chol")) == [["chol", "absent"]]
    with pytest.raises(InputError, match="needs the columns"):
        clinic_model().audit(x.add_prefix("other "))
    with pytest.raises(InputError, match="no row"):
        clinic_model().audit(x[:0])


@pytest.mark.parametrize(("keep", "severity"), [((), "low"), (("s",), "high")])
def test_a_reversed_shortcut_is_severe_only_if_the_model_uses_it(keep, severity):
    model, (same, _), (turned, _) = (
        shortcut_model(2, keep),
        *(with_shortcut(np.full(2_000, a), 2, 5) for a in (1.1, -1)),
    )
    assert model.audit(same).empty
    found = model.audit(turned)[["column", "problem", "severity"]]
    assert found.to_numpy().tolist() == [["s", "shortcut changed", severity]]


def test_unlike_pixels_and_texts_are_found_with_their_examples():
    rng, y = np.random.default_rng(0), np.arange(400) % 2
    x = rng.random((400, 1, 6, 6)) + y[:, None, None, None] * np.eye(6)
    model = CMBRLClassifier("linear", random_state=0).fit(x[:300], y[:300], np.arange(300) % 3)
    assert severe(model, x[300:]) == []
    assert severe(model, 3 - x[300:]) == [["all inputs", "unlike training"]]
    x[307] *= 5
    assert "counting from 0: 7," in model.audit(x[300:])["evidence"][0]

    words = np.array(
        [["good", "fine", "lovely", "it", "was"], ["bad", "poor", "awful", "it", "was"]]
    )
    texts = [" ".join(rng.choice(words[label], 6)) for label in y]
    params = {"data.text": ["review"], "data.text_backbone": "none"}
    model = CMBRLClassifier("linear", params=params, random_state=0).fit(texts[:300], y[:300])
    assert severe(model, texts[300:]) == []
    assert severe(model, [*texts[300:], " "]) == [["all inputs", "empty row"]]
    assert severe(model, ["das war sehr gut"] * 50) == [["review", "unlike training"]]


def test_predict_warns_in_python_at_the_command_line_and_when_served(tmp_path, capsys, caplog):
    model, x = clinic_model(), patients(100, 9)[0]
    broken = x.assign(chol=x["chol"] / 38.67)
    assert "'chol', unit or scale" in notes_of(lambda: model.predict_proba(broken))
    model.save(tmp_path / "model")
    broken.to_csv(tmp_path / "new.csv", index=False)
    assert (
        main(["predict", str(tmp_path), str(tmp_path / "new.csv"), f"--out={tmp_path}/p.csv"]) == 0
    )
    assert "warning: These rows differ from training. 'chol'" in capsys.readouterr().err
    answer = predictor_of(str(tmp_path), ())
    with caplog.at_level(logging.WARNING, "cmbrl"):
        answer(broken), answer(broken)
    assert caplog.text.count("unit or scale") == 2


def test_the_command_prints_and_writes_its_findings_and_keeps_other_files(tmp_path, capsys):
    clinic_model().save(tmp_path / "model")
    x = patients(100, 9)[0].replace("male", "=<b>M")
    (tmp_path / "new.csv").write_text(
        x.to_csv(index=False, sep=";") + ";;;\n" * 200 + "Total;24000;;\n"
    )
    command = ["audit", str(tmp_path / "model"), str(tmp_path / "new.csv")]
    for _ in range(2):
        assert main([*command, f"--out={tmp_path}/audit"]) == 0
    assert "1 severe finding in 100 rows." in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "audit/audit.csv")["column"].tolist() == ["sex"]
    assert "=&lt;b&gt;M" in (tmp_path / "audit/audit.html").read_text()
    assert main([*command, f"--out={tmp_path}"]) == 2


def test_what_the_model_stores_does_not_grow_with_its_rows(tmp_path):
    def size(rows):
        model = CMBRLClassifier("linear", random_state=0).fit(
            *patients(rows, 0), np.arange(rows) % 3
        )
        model.adapt(*patients(rows, 1, level=2)).save(tmp_path / str(rows))
        return sum(file.stat().st_size for file in (tmp_path / str(rows)).iterdir())

    assert size(6_000) < 1.5 * size(1_000)


def test_a_model_of_the_first_release_says_to_train_again():
    with pytest.raises(InputError, match="Train it again to audit"):
        load(RELEASE / "run").audit(pd.read_csv(RELEASE / "new.csv"))
