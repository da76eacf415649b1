"""Phase I on arrays: how many latents there are, and the residual label scores."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cmbrl.blanket.phase import screen_latents
from cmbrl.latent.phase import fit_latents, wants_identity
from cmbrl.latent.recovery import mean_correlation
from cmbrl.latent.spectrum import Spectrum
from cmbrl.params.schema import BlanketParams, InferenceParams, LatentParams
from cmbrl.predictor.scores import LabelScorer
from cmbrl.steps import train_vae
from cmbrl.utils.rows import Hints
from cmbrl.utils.runtime import CPU
from tests.support import rows_of

SHORT, ENCODER = LatentParams(steps=10, hidden=8), InferenceParams(mode="encoder")


def scaled(x, y, domain=None):
    return rows_of((x - x.mean(0)) / x.std(0), y, domain)


def mixture(columns, sources, noise=0.05, bend=lambda x: x, rows=2_000):
    rng = np.random.default_rng(100)
    z = rng.uniform(-1.7, 1.7, size=(rows, sources))
    x = bend(z @ rng.normal(size=(sources, columns)) / sources**0.5)
    return z, scaled(x + noise * rng.normal(size=x.shape), 1 * (z[:, 0] > rng.logistic(size=rows)))


@pytest.mark.parametrize("bend", [lambda x: x, np.tanh, lambda x: np.maximum(x, 0.3 * x)])
def test_a_wide_mixture_gets_a_latent_for_each_source(bend):
    z, rows = mixture(200, 5, bend=bend)
    found = fit_latents(rows, SHORT, 0, CPU)
    assert found.representation.names([]) == ["z0", "z1", "z2", "z3", "z4"]
    assert mean_correlation(z, found.rows.x.numpy()) > 0.97


def test_only_an_array_that_is_evidently_a_mixture_loses_its_columns():
    def keeps_columns(rows):
        return wants_identity(rows, SHORT, Spectrum(rows, 0))

    rows = mixture(12, 3)[1]
    assert not keeps_columns(rows)
    assert keeps_columns(replace(rows, hints=Hints.for_table()))
    assert keeps_columns(replace(rows, hints=Hints(keep=[1])))
    assert keeps_columns(mixture(12, 3, noise=0.5)[1])
    assert keeps_columns(mixture(12, 8)[1])
    own = torch.randn(len(rows), 1, generator=torch.Generator().manual_seed(0))
    assert keeps_columns(rows.with_x(torch.cat([rows.x, 0.3 * own], 1)))


@pytest.fixture(scope="module")
def faint():
    """Two directions with little variance tell the label: one in each half of the rows."""
    rng = np.random.default_rng(100)
    signals = rng.normal(size=(2_000, 2))
    x = mixture(60, 4)[1].x.numpy() + 0.05 * signals @ rng.normal(size=(2, 60))
    rows = scaled(x, np.r_[signals[:1_000, 0], signals[1_000:, 1]])
    return signals, rows, fit_latents(rows, replace(SHORT, encoder="x"), 0, CPU)


def scorer_for(rows, found):
    return LabelScorer(found.residual_features([rows]), rows.origin, found.rows, 0)


def test_a_residual_score_keeps_what_the_latents_miss(faint, tmp_path):
    signals, rows, found = faint
    train_vae.RECORD.save(found, tmp_path)
    found = train_vae.RECORD.load(tmp_path)
    scorer = scorer_for(rows, found)
    latents, whole = scorer.rows, found.representation.with_scores(scorer.fit(found.rows).maps)
    assert whole.names([]) == ["z0", "z1", "z2", "z3", "rest 1"]
    assert (latents.hints.scores, whole.stability[4]) == ([4], None)
    assert np.corrcoef(latents.x[:, 4], signals.sum(1))[0, 1] > 0.95
    encoded = whole.encode(rows.x, ENCODER, CPU)
    torch.testing.assert_close(encoded[:, :4], latents.x[:, :4])
    assert 0 < (encoded - latents.x)[:, 4].std() < 0.2, "Training rows' scores are cross-fitted."
    assert (whole.decode(encoded, CPU) - rows.x).square().mean() < 0.05


def test_new_weights_change_the_residual_score_alone(faint):
    signals, rows, found = faint
    weighted = replace(found.rows, weight=torch.tensor([1.99] * 1_000 + [0.01] * 1_000))
    scores = scorer_for(rows, found).fit(weighted)
    encoded = found.representation.with_scores(scores.maps).encode(rows.x, ENCODER, CPU)
    for z in (scores.added_to(found.rows).x, encoded):
        torch.testing.assert_close(z[:, :4], found.rows.x)
        assert np.corrcoef(z[:, 4], signals[:, 0])[0, 1] > 0.95


@pytest.mark.slow
def test_the_tests_keep_their_level_on_latents_that_were_shaped_with_the_label():
    """The label is noise, and the sources are Gaussian, so that only chance turns the latents."""
    p_values, test = [], BlanketParams(test="heldout", search="algorithm1", max_steps=100)
    for seed in range(100, 130):
        rng = np.random.default_rng(seed)
        rows = scaled(rng.normal(size=(600, 50)), rng.integers(2, size=600), np.arange(600) % 2)
        latents = fit_latents(rows, replace(SHORT, encoder="x", size=12), seed, CPU).rows
        p_values += [found.p_value for found in screen_latents(latents, test, seed, CPU).evidence]
    assert np.mean(np.array(p_values) < 0.05) < 0.06
    assert np.mean(np.array(p_values) < 0.005) < 0.012
