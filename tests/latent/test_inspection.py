"""`latents_`, `encode` and `decode`, and striking a latent out by its name."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from cmbrl import CMBRLClassifier, InputError, load
from cmbrl.datasets import synthetic
from cmbrl.inputs.dataset import Dataset
from cmbrl.report.run_summary import summary_lines
from cmbrl.steps.job import Job
from tests.support import hospital_table, notes_of, quick

SHORT = {"latent.steps": 100, "blanket.max_steps": 200, "predictor.learner": "linear"}
MIXING = np.random.default_rng(0).normal(size=(4, 160))


def mixed(strengths, seed=100, rows=4_000):
    """Four sources: one steady, one whose strength is each domain's own, and two idle ones."""
    rng, domain = np.random.default_rng(seed), np.arange(rows) % len(strengths)
    y, z = rng.integers(2, size=rows), rng.laplace(size=(rows, 4))
    z[:, 0] += 2 * y - 1
    z[:, 1] += np.array(strengths)[domain] * (2 * y - 1)
    return z @ MIXING + 0.3 * rng.normal(size=(rows, 160)), y, domain, z


X, Y, _, Z = mixed([2.0])
REVERSED = mixed([-2.0], seed=101)[:2]


@cache
def plain():
    return CMBRLClassifier(params=SHORT, random_state=0).fit(X, Y)


def test_each_source_is_one_latent_and_the_table_says_which_matter():
    table, z = plain().latents_, plain().encode(X)
    assert list(table)[:6] == ["name", "importance", "in_blanket", "p_value", "used", "removed"]
    assert list(z) == plain().latent_names_ == ["z0", "z1", "z2", "z3"]
    likeness = np.abs(np.corrcoef(z[table["name"]].T, Z.T)[:4, 4:])
    assert likeness.argmax(1)[:2].tolist() == [1, 0]
    assert likeness.max(1).min() > 0.97
    assert table["in_blanket"].tolist() == [True, True, False, False]
    assert (table["p_value"][:2] < 1e-6).all()
    assert table["importance"].sum() == pytest.approx(1, abs=0.001)
    assert set(table["name"][table["used"]]) == set(plain().get_feature_names_out())


def test_decode_undoes_encode_and_a_saved_model_does_the_same(tmp_path):
    z = plain().encode(X[:200])
    assert np.square(plain().decode(z) - X[:200]).mean() < 0.05 * X.var()
    assert plain().decode(z[z.columns[::-1]]).tolist() == plain().decode(z.to_numpy()).tolist()
    plain().save(tmp_path)
    pd.testing.assert_frame_equal(load(tmp_path).latents_, plain().latents_)
    pd.testing.assert_frame_equal(load(tmp_path).encode(X[:200]), z)
    for bad, message in [(z.drop(columns="z1"), "lacks the latents 'z1'"), (z / 0, "finite")]:
        with pytest.raises(InputError, match=message):
            plain().decode(bad)


def test_pixels_are_decoded_as_images():
    images = X[:300, :128].reshape(-1, 2, 8, 8)
    model = CMBRLClassifier(params=SHORT | {"latent.encoder": "x"}).fit(images, Y[:300])
    assert model.decode(model.encode(images[:3])).shape == (3, 2, 8, 8)


def test_a_tables_latents_are_all_its_columns_whether_they_are_used_or_not():
    table = hospital_table(600).set_axis(range(1_000, 1_600))
    x = table[["age", "dose", "pain"]]
    model = CMBRLClassifier(params=SHORT, random_state=0).fit(x, table["disease"])
    assert model.latents_["name"][0] == "age"
    assert model.encode(x)["dose"].corr(x["dose"]) == pytest.approx(1)


def test_an_unsteady_latent_is_removed_by_its_name():
    x, y, domain, z = mixed([2.5, 1.5, 0.7], rows=6_000)
    model = CMBRLClassifier(params=SHORT, random_state=0).fit(x, y, domain)
    (name,) = model.latents_.query("removed")["name"]
    assert name in model.latents_["name"][:2].tolist()
    assert abs(np.corrcoef(model.encode(x)[name], z[:, 1])[0, 1]) > 0.97
    assert model.shortcuts_["name"].tolist() == model.invariance_["left_out"] == [name]
    assert model.score(*REVERSED) > 0.75


@pytest.mark.parametrize("by_name", [False, True])
def test_a_latent_is_struck_out(by_name):
    model = CMBRLClassifier(params=SHORT | {"data.nuisance": ["Z0"] * by_name}, random_state=0)
    notes = notes_of(lambda: model.fit(X, Y, nuisance=None if by_name else plain().encode(X)["z0"]))
    assert ("The latent z0 was struck out. It is z0@" in notes) == by_name
    assert model.latents_.query("removed")["name"].tolist() == ["z0"]
    assert plain().score(*REVERSED) < 0.4 < 0.75 < model.score(*REVERSED)


def test_a_tag_from_another_seed_or_other_data_strikes_nothing():
    def run(rows, values):
        return Job(quick(SHORT, values), lambda: Dataset(X[rows], Y[rows])).run_all().evaluation

    same, other = slice(600), slice(600, 1_200)
    strike = {"data.nuisance": [run(same, {}).metrics["latents"][0]["strike"]]}
    assert run(same, strike).metrics["invariance"]["left_out"] == [strike["data.nuisance"][0][:2]]
    for rows, values in [(same, strike | {"seed": 1}), (other, strike)]:
        with pytest.raises(InputError, match="other data, other settings or another seed"):
            run(rows, values)
    (whole,) = strike["data.nuisance"]
    (note,) = run(same, {"data.nuisance": [whole[:-6]]}).model.predictor.notes
    assert f"It is {whole} here" in note
    with pytest.raises(InputError, match="z40"):
        run(same, {"data.nuisance": ["z40"]})


def test_a_run_on_kncopy_and_tint_sizes_reports_how_well_they_came_back():
    job = Job(quick(SHORT), lambda: synthetic.structural_model(6_000, 100, "weak")).run_all()
    metrics = job.evaluation.metrics
    assert metrics["recovery"]["correlation"] > 0.85
    assert f"F1 is {metrics['recovery']['blanket_f1']:.2f}" in " ".join(summary_lines(metrics, "m"))
    members = [own["latent"] for own in metrics["latents"] if own["in_blanket"]]
    assert sorted(members) == job.product("verify").selected
