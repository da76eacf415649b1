"""What keeps the predictor from learning its training rows by heart."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from cmbrl.learners.network import NetworkLearner, augmented
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.phase import fit_predictor
from cmbrl.utils.rows import Hints
from cmbrl.utils.runtime import torch_generator
from tests.support import rows_of

KINDS = {"columns": Hints(), "features": Hints().after_vae(), "pixels": Hints(2).after_vae()}
ALTERNATING = torch.arange(20_000)[None] % 2


def losses(loss, kind, network=None, **params):
    """Two rows, 0 and 1, take turns in a batch, and the network returns its input."""
    rows = replace(rows_of([[0.0], [1.0]], [0, 1]), hints=KINDS[kind])
    row_loss = augmented(loss, rows, PredictorParams(**params))
    return row_loss(network or nn.Identity(), ALTERNATING, torch_generator(0))


def distance(output, batch):
    return (output[..., 0] - batch).abs()


@pytest.mark.parametrize(
    ("blend", "share"), [("auto", 0.1), (0.3, 0.3), (0.5, 0.5), (0, 0)], ids=str
)
def test_a_blend_takes_the_same_share_of_the_other_rows_input_and_loss(blend, share):
    inputs = losses(lambda output, _: output[..., 0], "features", blend=blend)
    labels = losses(lambda _, batch: batch.float(), "features", blend=blend)
    torch.testing.assert_close(inputs, labels)
    shares = (inputs - ALTERNATING).abs()
    assert shares.mean() == pytest.approx(share, abs=0.005)
    assert shares.max() <= 0.5


def test_pixels_get_noise_and_columns_and_scored_rows_get_nothing():
    assert losses(distance, "pixels").square().mean().sqrt() == pytest.approx(0.4, abs=0.01)
    assert not losses(distance, "columns").any()
    assert not any(losses(distance, kind, nn.Identity().eval()).any() for kind in KINDS)


def test_the_noise_of_identified_latents_is_that_of_the_vaes_own():
    slopes = torch.tensor([[1.0, 0], [1, 1], [0, 3]])
    rows = replace(rows_of(np.zeros((2, 3)), [0, 1]), hints=Hints(noise=slopes.tolist()))
    noise = rows.with_columns([1, 2]).jitter(0.5)(torch.zeros(100_000, 2), torch_generator(0))
    torch.testing.assert_close(noise.T.cov(), (slopes @ slopes.T)[1:, 1:] / 4, atol=0.03, rtol=0)


def test_the_luck_that_chose_a_blanket_is_not_learnt():
    """The label is a coin's toss, and the members are the latents that happen to follow it."""
    rng = np.random.default_rng(0)
    z, y = rng.normal(size=(600, 300)), rng.integers(2, size=600)
    members = sorted(np.abs((y - y.mean()) @ z).argsort()[-50:].tolist())
    rows, params = (
        replace(rows_of(z, y), hints=KINDS["features"]),
        PredictorParams(max_steps=100, refit=False),
    )

    def confidence(predictor):
        new = torch.randn(1_000, len(members), generator=torch_generator(1))
        return predictor.outputs(new).softmax(1).amax(1).mean()

    assert (
        confidence(
            fit_predictor(
                rows.with_x(rows.x[:, members]), NetworkLearner(params), params, 0
            ).predictor
        )
        > 0.6
    )
    assert (
        confidence(fit_predictor(rows, NetworkLearner(params), params, 0, [members]).predictor)
        < 0.53
    )
