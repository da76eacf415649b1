import pytest

from cmbrl import InputError
from cmbrl.flows.dvc import render_adapt_dvc, render_dvc
from cmbrl.params.file import read_params, render_params
from cmbrl.params.methods import apply_method, chosen_values
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from tests.support import PROJECT


def read(tmp_path, content):
    (tmp_path / "params.yaml").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return read_params(tmp_path / "params.yaml")


def test_the_committed_files_mirror_the_schema_and_the_stages():
    assert (PROJECT / "params.yaml").read_text() == render_params(Params())
    assert (PROJECT / "dvc.yaml").read_text() == render_dvc(checkout=True)
    assert (PROJECT / "adapt/dvc.yaml").read_text() == render_adapt_dvc()


@pytest.mark.parametrize("name", ["no", "null", "1.0", "007", "a: b # c", "größe", "${x}", " a"])
def test_a_column_name_survives_being_written(name, tmp_path):
    params = override(Params(), {"data.target": name, "data.drop": [name]})
    assert read(tmp_path, render_params(params)) == params


@pytest.mark.parametrize(
    "text",
    [
        "method: erm\nlatent:\n  noise: 1e-3\n  steps: 1000\n",
        "\ufeffmethod: ERM\r\n\r\nlatent:\r\n    noise: '0.001'\r\n    steps: 1e3\r\nblanket:\r\n",
        "---\nmethod: erm # mine\nlatent: {noise: .001, steps: 1_000}",
    ],
)
def test_spellings_of_one_file(text, tmp_path):
    wanted = {"method": "erm", "latent.noise": 0.001, "latent.steps": 1_000}
    assert read(tmp_path, text) == override(Params(), wanted)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("latent:\n  step: 3", "no parameter 'latent.step'. Did you mean 'latent.steps'"),
        ("latent:\n  steps: 2.5", "latent.steps must be 'auto' or a whole number"),
        ("blanket:\n  level: 0,05", "blanket.level must be a number"),
        ("seed: 1\nseed: 2", "Line 2.*duplicate"),
        ("latent:\n\tsteps: 3", "Line 2"),
        ("latent: 3", "section"),
        ("seed: 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_a_loaded_estimator_keeps_the_positive_class():
    params = apply_method(override(Params(), {"data.positive": "died", "data.target": "outcome"}))
    assert chosen_values(params) == {"data.positive": "died"}


def test_a_method_sets_only_the_switches_left_at_auto():
    params = apply_method(override(Params("cmbrl-paper"), {"latent.encoder": "x"}))
    assert (params.latent.encoder, params.blanket.test) == ("x", "entropy")
