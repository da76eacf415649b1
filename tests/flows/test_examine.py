"""`cmbrl examine` on files and saved models, and what MLflow gets of it."""

import json
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient

from cmbrl import CMBRLClassifier
from cmbrl.flows.environment import local_mlflow_uri
from tests.concepts.cases import WORDS_ALONE, biographies
from tests.flows.conftest import run_here
from tests.flows.test_report import MARKUP, opened
from tests.support import CMBRL, QUICK, hospital_table, predicted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def examined(source, *options):
    out = source.with_name("examined")
    output = run_here(*CMBRL, "examine", source, *options, "--out", out)
    return json.loads((out / "metrics.json").read_bytes()), output


def logged(output, name):
    run = output.partition("MLflow: run ")[2].split()[0]
    return Path(MlflowClient(local_mlflow_uri()).download_artifacts(run, name)).read_text()


def test_saved_models_and_their_columns_of_predictions_give_the_same(tmp_path):
    table, new = hospital_table(600), hospital_table(400, 1).drop(columns="visit")
    for name, columns in (("old", ["dose", "age"]), ("new", ["dose", "age", "pain"])):
        model = CMBRLClassifier("linear", params=QUICK).fit(table[columns], table["disease"])
        model.save(tmp_path / name)
    new.to_csv(source := tmp_path / "rows.csv", index=False)
    roles = "--target=disease", "--domain=hospital"
    of_models, output = examined(
        source, f"--model={tmp_path}/old", f"--model={tmp_path}/new", *roles
    )
    assert "pain" in [own["name"] for own in of_models["reliance"]]
    assert "pain" not in [own["name"] for own in of_models["baseline"]["reliance"]]
    assert "which is better" in output

    old = predicted(tmp_path / "old", source, out=tmp_path / "old.csv")
    both = new.join(predicted(tmp_path / "new", source)).assign(old=old["probability_yes"])
    both.rename(columns=str.upper).to_csv(source, sep=";", decimal=",", index=False)
    of_columns, _ = examined(source, "--prediction=old", "--prediction=probability_", *roles)
    for key in ("accuracy", "auroc", "brier"):
        assert of_columns["difference"][key] == pytest.approx(
            of_models["difference"][key], abs=1e-6
        )
    shares = [[own["share"] for own in found["reliance"]] for found in (of_columns, of_models)]
    assert shares[0] == pytest.approx(shares[1], abs=1e-4)


def test_embeddings_need_no_labels(tmp_path):
    x = np.random.default_rng(100).normal(size=(300, 40))
    np.savez(tmp_path / "rows.npz", x=x, guess=3 * x[:, 7])
    metrics, output = examined(tmp_path / "rows.npz", "--prediction=guess")
    assert ([own["name"] for own in metrics["reliance"]], metrics["groups"]) == (["x7"], [])
    assert "There are no labels." in output


def scored_biographies(folder):
    table = biographies(600).replace("F", MARKUP)
    model = CMBRLClassifier("linear", params=QUICK | WORDS_ALONE).fit(table[["text"]], table["job"])
    table["p"] = model.predict_proba(table)[:, 1]
    # This differs from sex in one row, which subtracting the groups would give away.
    table["gender"] = table["sex"].mask(table.index == table["sex"].eq("M").idxmax(), MARKUP)
    table.to_csv(source := folder / "rows.csv", index=False)
    options = "--prediction=p --target=job --text=text --attribute=sex --attribute=gender"
    return table, *examined(source, *options.split())


def test_mlflow_gets_no_text_and_no_groups_that_give_a_person_away(tmp_path):
    _, metrics, output = scored_biographies(tmp_path)
    shared = json.loads(logged(output, "metrics.json"))
    local, sent = ({own["concept"] for own in found["groups"]} for found in (metrics, shared))
    assert ("gender" in local, "sex" in sent, "gender" in sent) == (True, True, False)
    assert "<blockquote>" in (tmp_path / "examined/examination.html").read_text()
    page = logged(output, "examination.html")
    assert "<blockquote>" not in page
    assert "whose gender" not in page
    assert str(tmp_path) not in page + json.dumps(shared)


@pytest.mark.slow
def test_the_page_fits_a_phone_and_keeps_names_as_text(tmp_path, page):
    scored_biographies(tmp_path)
    opened(page, tmp_path / "examined/examination.html")
    assert page.get_attribute("#verdict", "class") == "box red"
    assert f"'surgeon' rows whose sex is '{MARKUP}'" in page.inner_text("#groups")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Give --prediction or --model"),
        (["--prediction=risk"], "There is no column 'risk'"),
        (["--prediction=age", "--target=disease"], "no probabilities"),
        (["--prediction=disease", "--target=disease"], "cannot play two parts"),
    ],
)
def test_bad_options_are_named(options, message, hospitals):
    out = hospitals.with_name("out")
    assert message in run_here(*CMBRL, "examine", hospitals, *options, "--out", out, status=2)
    assert not out.exists()
