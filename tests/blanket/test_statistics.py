from dataclasses import replace

import numpy as np
import pytest
import torch

from cmbrl.blanket.heldout import MaskedOutputs, SubsetRegression, masked_input
from cmbrl.blanket.phase import TESTS, screen_latents, verify_blanket
from cmbrl.blanket.search import label_parents
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import BlanketParams
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Hints
from cmbrl.utils.runtime import CPU, torch_generator
from tests.support import rows_of


def trained(name, x, y, steps=500, weight=None):
    rows = replace(rows_of(x, y), weight=weight)
    folds = Folds(rows, 4, 0)
    return TESTS[name](TESTS[name].train(rows, folds, steps, 0)[0], rows, folds, 0)


@pytest.mark.parametrize("name", TESTS)
def test_the_estimate_matches_the_gaussian_closed_form(name):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6_000, 3))
    test = trained(name, x, (x[:, 0] + x[:, 1] + rng.normal(size=len(x))) / 3**0.5)
    assert test(0, frozenset({1, 2})).estimate == pytest.approx(np.log(2) / 2, abs=0.04)
    assert test(0, frozenset()).estimate == pytest.approx(np.log(3 / 2) / 2, abs=0.04)
    assert test(2, frozenset({0, 1})).estimate == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("name", TESTS)
def test_xor_shows_only_given_its_partner(name):
    x = np.random.default_rng(0).choice([-1.0, 1.0], (2_000, 3))
    test = trained(name, x, 1 * (x[:, 0] != x[:, 1]), steps=300)
    together, alone = test(0, frozenset({1})), test(0, frozenset())
    assert together.estimate == pytest.approx(np.log(2), abs=0.05)
    assert alone.estimate == pytest.approx(0, abs=0.02)
    assert name == "entropy" or together.p_value < 1e-20 < 0.01 < alone.p_value


@pytest.mark.parametrize("discrete", [False, True])
def test_the_level_holds_for_decoys_that_correlate_with_the_cause(discrete):
    p_values = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(1_000, 31))
        x[:, 1:] = 0.7 * (x[:, 1:] + x[:, :1])
        y = 0.7 * (x[:, 0] + rng.normal(size=len(x)))
        test = trained("heldout", x, 1 * (y > 0) if discrete else y, steps=150)
        p_values += [test(i, frozenset(range(31)) - {i}).p_value for i in range(1, 31)]
        assert test(0, frozenset({1})).p_value < 1e-6
    assert np.mean(np.array(p_values) <= 0.05) <= 0.08


@pytest.mark.parametrize("size", [0, 2, 5, 8])
def test_the_shortcuts_for_small_and_large_sets_are_exact(size):
    generator = torch_generator(size)
    z, values = torch.randn(60, 9, generator=generator), torch.randn(60, 2, generator=generator)
    given, regression = frozenset(range(size)), SubsetRegression(z)
    design, wanted = (
        torch.cat([z[:, :size], torch.ones(60, 1)], 1),
        torch.cat([z[:, 8:], values], 1),
    )
    left = (wanted - design @ torch.linalg.lstsq(design, wanted).solution).double()
    torch.testing.assert_close(regression.latent_residual(8, given), left[:, 0], atol=1e-4, rtol=0)
    torch.testing.assert_close(regression.residuals(values, given), left[:, 1:], atol=1e-4, rtol=0)

    network = MLP([18, 8, 8, 2], generator, members=2).requires_grad_(False)
    masked, known = MaskedOutputs(network, z, [30, 30]), (torch.arange(9) < size).float()
    first = masked.first_layer(given)
    for found, mask in (
        (masked.outputs(first), known),
        (masked.outputs_with(first, 8, z[:, 8]), known + torch.eye(9)[8]),
    ):
        torch.testing.assert_close(
            found, network(masked_input(z, mask).view(2, 30, 18)).view(60, 2)
        )


def test_icarl_keeps_the_parents_and_not_the_child():
    rng = np.random.default_rng(0)
    a, b, other, *noise = rng.normal(size=(5, 3_000))
    y = a + b + noise[0]
    assert label_parents(rows_of(np.stack([a, y + noise[1], b, other], 1), y), 0.01, 0) == [0, 2]


@pytest.mark.parametrize("name", TESTS)
def test_the_weights_decide_which_dependence_counts(name):
    rng = np.random.default_rng(100)
    x, first = rng.normal(size=(3_000, 2)), np.arange(3_000) < 1_500
    y = (np.where(first, x[:, 0], x[:, 1]) + rng.normal(size=len(x))) / 2**0.5
    test = trained(name, x, y, 200, weight=torch.from_numpy(np.where(first, 2, 1e-4)).float())
    real, other = test(0, frozenset({1})), test(1, frozenset({0}))
    assert (real.estimate, other.estimate) == pytest.approx((np.log(2) / 2, 0), abs=0.06)
    assert name == "entropy" or real.p_value < 1e-20 < 0.001 < other.p_value


@pytest.mark.parametrize(("identified", "selected"), [(True, [0]), (False, [0, 1])])
def test_a_learnt_latent_needs_the_least_effect_and_a_column_does_not(identified, selected):
    x = np.random.default_rng(100).normal(size=(4_000, 3))
    rows = rows_of(x[:, :2], (x[:, 0] + 0.1 * x[:, 1] + x[:, 2]) / 2**0.5)
    rows = replace(rows, hints=Hints(identified=identified))
    params = BlanketParams("heldout", "algorithm1", min_effect=0.05, lenient=False, max_steps=100)
    screening = screen_latents(rows, params, 0, CPU)
    assert verify_blanket(rows, screening, params, 0, CPU).selected == selected
