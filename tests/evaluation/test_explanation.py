import numpy as np
import pandas as pd
import pytest
from scipy import special

from cmbrl import CMBRLClassifier, CMBRLRegressor
from cmbrl.flows.cli import main
from tests.new_domain.cases import clinic_model, patients, shortcut_model, with_shortcut
from tests.support import QUICK, predicted


def test_a_linear_models_contributions_are_its_terms():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["a", "b"])
    params = {"data.validation": 0, "predictor.options.penalty": 0}
    model = CMBRLRegressor("linear", params=params).fit(x, 30 * x["a"] - 10 * x["b"])
    pd.testing.assert_frame_equal(
        model.explain(x[7:9]), ((x - x.mean()) * [30, -10])[7:9], atol=0.01
    )


def test_contributions_add_up_share_a_product_and_do_not_depend_on_the_batch():
    x = np.random.default_rng(0).choice([-1.0, 1.0], (600, 3))
    model = CMBRLRegressor("erm", params=QUICK, random_state=0).fit(x, x[:, 0] * x[:, 1])
    parts = model.explain(x[:20])
    assert np.ptp(model.predict(x[:20]) - parts.sum(axis=1)) < 1e-4
    assert parts.abs().mean().tolist() == pytest.approx([0.5, 0.5, 0], abs=0.15)
    np.testing.assert_allclose(model.explain(x[3:4]), parts[3:4], atol=1e-5)


def test_a_removed_shortcut_contributes_nothing_until_it_is_relearnt():
    model, (x, _) = shortcut_model(2), with_shortcut(np.full(1_000, -1), 2, 1)
    assert not model.explain(x[["a", "b"]])["s"].any()
    adapted = model.adapt(x)
    parts = adapted.explain(x)
    assert parts["s"].corr(x["s"]) < -0.9
    assert np.ptp(special.logit(adapted.predict_proba(x)[:, 1]) - parts.sum(axis=1)) < 1e-3


def test_pixels_are_explained_by_their_latents():
    x, y = np.random.default_rng(0).random((90, 1, 12, 12)), np.arange(90) % 3
    params = QUICK | {"blanket.test": "none", "latent.size": 3}
    model = CMBRLClassifier(learner="linear", params=params, random_state=0).fit(x, y)
    assert list(model.explain(x[:2])) == list(model.get_feature_names_out())


def test_predict_copies_identifiers_as_written_and_adds_contributions(tmp_path, capsys):
    model, x, source = clinic_model(), patients(3, 1)[0], tmp_path / "new.csv"
    model.save(tmp_path / "model")
    x.assign(Patient=["007", "1.50", "=A1"], prediction=1).to_csv(source, index=False)
    for _ in range(2):
        table = predicted(tmp_path / "model", source, "--id=patient", "--explain")
    assert list(table)[:2] == ["Patient", "prediction"]
    assert table["Patient"].tolist() == ["007", "1.50", "'=A1"]
    np.testing.assert_allclose(table.filter(like="contribution_"), model.explain(x), atol=1e-6)
    for name, message in (("patent", "Did you mean 'Patient'"), ("prediction", "cannot copy")):
        assert (
            main(["predict", str(tmp_path), str(source), f"--id={name}", f"--out={tmp_path}/p.csv"])
            == 2
        )
        assert message in capsys.readouterr().err
