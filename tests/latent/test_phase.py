from dataclasses import replace

import numpy as np
import pytest
import torch

from cmbrl import TrainingError
from cmbrl.latent import vae
from cmbrl.latent.phase import fit_latents
from cmbrl.latent.recovery import mean_correlation
from cmbrl.latent.representation import optimize_latents
from cmbrl.nn import training as loops
from cmbrl.params.schema import InferenceParams, LatentParams
from cmbrl.utils.rows import Hints
from cmbrl.utils.runtime import CPU
from tests.support import rows_of

SHORT = LatentParams(steps=30, hidden=16, identify=False)


def fit_representation(*arguments):
    return fit_latents(*arguments).representation


def mixed(columns, sources=4):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(600, sources))
    x = z @ rng.normal(size=(sources, columns)) + 0.05 * rng.normal(size=(600, columns))
    return z, rows_of((x - x.mean(0)) / x.std(0), 1 * (z[:, 0] > 0))


@pytest.mark.parametrize(
    ("columns", "named", "encoder"),
    [(20, False, "identity"), (200, True, "identity"), (200, False, "x")],
)
def test_without_identification_narrow_tables_need_no_vae(columns, named, encoder):
    rows = replace(mixed(columns)[1], hints=Hints.for_table() if named else Hints())
    assert fit_representation(rows, SHORT, 0, CPU).encoder == encoder


def test_the_active_latents_are_as_many_as_the_sources_and_span_them():
    z, rows = mixed(200)
    representation = fit_representation(rows, replace(SHORT, noise=0.3), 0, CPU)
    found = representation.training_latents(rows, CPU).x.numpy()
    assert found.shape[1] == 4
    assert np.linalg.lstsq(found, z - z.mean(0))[1].max() / len(z) < 0.01


def test_eq_7_finds_the_ridge_solution_of_a_linear_decoder_row_by_row():
    rows = mixed(10)[1]
    params = replace(SHORT, encoder="x", size=4, noise=1.0, steps=1, learning_rate=1e-12)
    fitted, x = fit_representation(rows, params, 0, CPU).vae, rows.x[:20]
    inference = InferenceParams(steps=300, blanket_penalty=0.1, spurious_penalty=3.0)
    found = optimize_latents(fitted, x, torch.tensor([0, 2]), inference)
    w, penalties = fitted.decoder.linear, torch.tensor([0.1, 3, 0.1, 3])
    exact = torch.linalg.solve(w @ w.T + 2 * penalties.diag(), w @ x.T).T
    torch.testing.assert_close(found, exact, atol=1e-3, rtol=0)
    alone = optimize_latents(fitted, x[:1], torch.tensor([0, 2]), inference)
    torch.testing.assert_close(alone, found[:1], atol=1e-4, rtol=0)


def test_a_nan_loss_names_the_cure():
    params = replace(SHORT, encoder="x", learning_rate=1e6)
    with pytest.raises(TrainingError, match=r"NaN.*latent\.learning_rate"):
        fit_representation(mixed(10)[1], params, 0, CPU)


def test_a_stopped_training_resumes_and_ends_with_the_same_weights(tmp_path, monkeypatch):
    rows, params, steps = mixed(10)[1], replace(SHORT, encoder="x"), []
    whole, losses = fit_representation(rows, params, 0, CPU), vae.vae_losses

    def stopping_once(*arguments):
        steps.append(None)
        if len(steps) == 20:
            raise KeyboardInterrupt
        return losses(*arguments)

    monkeypatch.setattr(loops, "INTERVAL_SECONDS", 0)
    monkeypatch.setattr(vae, "vae_losses", stopping_once)
    with loops.checkpoints_in(tmp_path):
        with pytest.raises(KeyboardInterrupt):
            fit_representation(rows, params, 0, CPU)
        resumed = fit_representation(rows, params, 0, CPU)
    assert len(steps) == params.steps + 1
    assert resumed.curve == whole.curve
    torch.testing.assert_close(resumed.vae.state_dict(), whole.vae.state_dict(), atol=0, rtol=0)


def test_mcc_forgives_order_sign_and_scale_but_no_rotation():
    z = np.random.default_rng(0).normal(size=(20_000, 2))
    assert mean_correlation(z, z[:, ::-1] * [-3, 2] + 1) == pytest.approx(1)
    assert mean_correlation(z, z @ [[1, 1], [1, -1]]) == pytest.approx(0.5**0.5, abs=0.01)
    assert mean_correlation(z, z[:, :1]) == pytest.approx(0.5)
