import numpy as np
import pytest
import torch
from scipy import special

from cmbrl.shortcuts.axes import shift_axes
from cmbrl.shortcuts.check import Check, compare_slopes, correction_helps
from tests.support import rows_of

DOMAIN = np.arange(1_500) % 3


def checked(seed, discrete, slopes):
    """Base rates and noise always differ between the domains."""
    rng = np.random.default_rng(seed)
    score = rng.normal(size=len(DOMAIN))
    mean = np.array(slopes)[DOMAIN] * score + DOMAIN - 1
    if not discrete:
        y = mean + (1 + DOMAIN) * np.abs(score) * rng.normal(size=len(score)) / 3
        return compare_slopes(torch.tensor(score[:, None]), rows_of(score[:, None], y, DOMAIN))
    y, logits = 1 * (rng.random(len(score)) < special.expit(mean)), np.stack([0 * score, score], 1)
    return compare_slopes(torch.tensor(logits), rows_of(logits, y, DOMAIN))


@pytest.mark.parametrize("discrete", [False, True])
def test_equal_slopes_pass_at_the_stated_level(discrete):
    p_values = np.array([checked(seed, discrete, [1, 1, 1]).p_value for seed in range(100)])
    assert (p_values < 0.05).mean() <= 0.1
    assert 0.35 < np.median(p_values) < 0.65


@pytest.mark.parametrize("discrete", [False, True])
def test_unequal_slopes_are_measured_and_fail(discrete):
    check = checked(0, discrete, [0.5, 1, 2])
    assert check.p_value < 1e-6
    assert list(check.slopes.values()) == pytest.approx([0.5, 1, 2], rel=0.3)


@pytest.mark.parametrize("discrete", [False, True])
def test_the_spread_of_losses_follows_difficulty_and_not_base_rates(discrete):
    def spread(noise):
        rng, domain = np.random.default_rng(0), np.arange(30_000) % 2
        signal = 2.0 * (rng.random(len(domain)) < np.array([0.2, 0.7])[domain]) - 1
        seen = signal + np.array(noise)[domain] * rng.normal(size=len(domain))
        output = np.stack([-seen, seen], 1) if discrete else seen[:, None]
        y = 1 * (signal > 0) if discrete else signal + 3 * domain
        return compare_slopes(torch.tensor(output), rows_of(output, y, domain)).loss_spread

    assert spread([1, 1]) < 0.03
    # Half the difference of two variances, or of two integrals of log(1 + exp(-2 * seen)).
    assert spread([1, 2]) == pytest.approx(0.29 if discrete else 1.5, rel=0.1)


@pytest.mark.parametrize(
    ("statistics", "spreads", "kept"),
    [
        pytest.param((24, 3), (0.04, 0.01), True, id="a small cut that evens the losses"),
        pytest.param((24, 3), (0.04, 0.13), False, id="a small cut that spreads them"),
        pytest.param((24, 0.1), (0.04, 0.13), False, id="the same with more luck"),
        pytest.param((600, 3), (0.04, 0.13), True, id="a cut beyond luck"),
        pytest.param((600, 200), (0.04, 0.01), False, id="too little of a cut"),
    ],
)
def test_a_cut_that_luck_could_give_needs_the_losses_to_agree(statistics, spreads, kept):
    before, after = (
        Check(statistic, 2, np.exp(-statistic / 2), {}, skill, spread)
        for statistic, skill, spread in zip(statistics, (1.7, 1.4), spreads, strict=True)
    )
    assert correction_helps(before, after, 0.001) is kept


def test_one_usable_domain_is_not_compared():
    score = torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
    assert (
        compare_slopes(score, rows_of(score.numpy(), np.arange(100) % 2, 1 * (np.arange(100) > 90)))
        is None
    )


@pytest.mark.parametrize("discrete", [False, True])
def test_the_shift_axis_is_where_the_label_moves_and_not_where_the_domain_does(discrete):
    rng = np.random.default_rng(0)
    z, y = rng.normal(size=(len(DOMAIN), 5)), rng.choice([0, 1], len(DOMAIN))
    z[:, 0] += 2 * y
    z[:, 1] += 3 * DOMAIN
    labels = y if discrete else y.astype(float)
    assert shift_axes(rows_of(z, labels, DOMAIN), 0).shape[1] == 0
    z[:, 2] += 2 * y * DOMAIN
    (axis,) = shift_axes(rows_of(z, labels, DOMAIN), 0).T
    assert axis[2].abs() / axis.norm() > 0.95
