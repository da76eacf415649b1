from dataclasses import replace

import numpy as np
import pytest
import torch

from cmbrl.datasets import synthetic
from cmbrl.latent.recovery import mean_correlation, recovery
from cmbrl.nn.unmixing import Unmixing
from tests.support import rows_of

ROWS, SIZE = 3_000, 4


def unmixed(z, y, domain=None, **changes):
    """Mix the sources linearly, and give the unmixing and its latents."""
    mixing = np.random.default_rng(0).normal(size=(z.shape[1],) * 2)
    rows = replace(rows_of(z @ mixing, y, domain), **changes)
    unmixing = Unmixing.fit(rows, 0)
    return unmixing, unmixing.flow(rows.x).numpy()


@pytest.mark.parametrize("shape", ["laplace", "uniform"])
@pytest.mark.parametrize("classes", [True, False])
def test_sources_that_are_not_gaussian_need_no_domains(shape, classes):
    rng = np.random.default_rng(100)
    z = getattr(rng, shape)(size=(ROWS, SIZE))
    y = (z[:, 1] - 0.5 * z[:, 3]) / z.std() + 2 * rng.normal(size=ROWS)
    unmixing, found = unmixed(z, 1 * (y > np.median(y)) if classes else y)
    assert mean_correlation(z, found) > 0.99
    assert min(unmixing.stability) > 0.95
    signed = np.corrcoef(found[:, :2].T, z[:, [1, 3]].T).diagonal(2)
    assert signed == pytest.approx([1, -1], abs=0.02), "They are ordered, and rise with the label."


@pytest.mark.parametrize("by_label", [False, True])
def test_gaussian_sources_are_told_apart_by_their_variances(by_label):
    rng = np.random.default_rng(100)
    cell, other = np.arange(3 * ROWS) % 3, rng.integers(2, size=3 * ROWS)
    scales = np.array([[1, 1, 1, 1], [3, 1, 0.4, 1], [1, 3, 1, 1]])
    z = rng.normal(size=(3 * ROWS, SIZE)) * scales[cell]
    found = unmixed(z, *((cell, None) if by_label else (other, cell)))[1]
    assert mean_correlation(z, found) > 0.98


def test_what_the_data_cannot_identify_is_unstable():
    rng = np.random.default_rng(100)
    z = np.hstack([rng.laplace(size=(ROWS, 1)), rng.normal(size=(ROWS, 9))])
    stability = unmixed(z, 1 * (z[:, 0] + 3 * rng.normal(size=ROWS) > 0))[0].stability
    assert stability[0] > 0.9
    assert np.mean(stability[1:]) < 0.7


def test_rows_of_little_weight_do_not_turn_the_latents():
    rng = np.random.default_rng(100)
    z, y = rng.laplace(size=(ROWS, 2)), rng.integers(2, size=3 * ROWS)
    both = np.vstack([z, rng.laplace(size=(2 * ROWS, 2)) ** 3 @ [[1, 1], [1, -1]] / 30])
    weight = torch.tensor([3.0] * ROWS + [1e-4] * 2 * ROWS)
    assert mean_correlation(z, unmixed(both, y)[1][:ROWS]) < 0.9
    assert mean_correlation(z, unmixed(both, y, weight=weight)[1][:ROWS]) > 0.99


def test_a_marker_of_the_domain_stays_in_one_latent():
    rng, domain = np.random.default_rng(100), np.arange(ROWS) % 3
    z = np.column_stack([rng.laplace(size=(ROWS, 3)), domain + 1e-3 * rng.normal(size=ROWS)])
    assert mean_correlation(z, unmixed(z, rng.integers(2, size=ROWS), domain)[1]) > 0.97


@pytest.mark.parametrize(("rows", "columns"), [(2, 1), (3, 5), (12, 3), (200, 1)])
def test_few_rows_and_constant_columns_give_finite_latents(rows, columns):
    x = np.random.default_rng(100).normal(size=(rows, columns))
    x[:, 1:2] = 0
    data = rows_of(x, np.arange(rows) % 2)
    unmixing = Unmixing.fit(data, 0)
    assert unmixing.flow(data.x + 1).isfinite().all()
    assert np.isfinite(unmixing.stability).all()


@pytest.mark.slow
def test_dependent_causes_behind_a_nonlinear_mixing_are_found_and_decoded():
    data = synthetic.structural_model(20_000, 100, "weak")
    x = data.x - data.x.mean(0)
    x = x @ np.linalg.svd(x, full_matrices=False)[2][:6].T
    rows = rows_of(x, data.y, np.unique(data.domain, return_inverse=True)[1])
    linear, bent = (Unmixing.fit(rows, 0, linear) for linear in (True, False))
    found = [mean_correlation(data.truth, own.flow(rows.x).numpy()) for own in (linear, bent)]
    assert bent.coupled
    assert 0.92 < found[0] < found[1] - 0.01
    torch.testing.assert_close(bent.flow.inverse(bent.flow(rows.x)), rows.x, atol=1e-3, rtol=0)


def test_the_blankets_f1_goes_through_the_matching():
    truth = np.random.default_rng(100).normal(size=(500, 4))
    found = recovery(truth[:, :3], [0, 1], -truth[:, ::-1], [3, 0, 1])
    assert found == pytest.approx({"correlation": 1, "blanket_f1": 2 / 5})
