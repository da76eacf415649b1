from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special

from cmbrl import check_invariance
from cmbrl.shortcuts.directions import shift_axes
from cmbrl.shortcuts.findings import Suspect
from cmbrl.shortcuts.search import is_steadier, remainder_instability
from cmbrl.shortcuts.slopes import DomainRegression, compare_slopes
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


def slopes_of(strengths, seed=0, rows=6_000):
    """Of a latent that follows the label with those strengths, plus noise."""
    rng, domain = np.random.default_rng(seed), np.arange(rows) % 3
    y = rng.integers(2, size=rows)
    signal = np.array(strengths)[domain] * (2 * y - 1) + rng.normal(size=rows)
    rows = rows_of(signal[:, None], y, domain)
    return DomainRegression(rows).on_label(rows.x[..., None])


@pytest.mark.parametrize(
    ("after", "cured"),
    [
        pytest.param((0.6, 0.6, 0.6), True, id="a steady remainder"),
        pytest.param((0.8, 0.55, 0.3), False, id="a remainder as unsteady as the whole"),
        pytest.param((0.05, 0.05, 0.05), False, id="a remainder too weak to show anything"),
    ],
)
def test_a_removal_must_leave_what_is_steady_and_strong_enough_to_tell(after, cured):
    own = slopes_of((1.6, 1.1, 0.6))
    suspect = Suspect.of_slopes([0], [own])
    remainder, _ = remainder_instability(slopes_of(after, seed=1))
    assert is_steadier(remainder, [suspect]) is cured


@pytest.mark.parametrize("visits", [1, 5])
@pytest.mark.parametrize("discrete", [False, True])
def test_the_slopes_on_the_label_keep_their_level_and_find_a_shift(discrete, visits):
    rng, site = np.random.default_rng(0), np.arange(900) % 3
    y = rng.normal(size=len(site)) + site / 2
    y = 1 * (y > 0.5) if discrete else y
    x = y[:, None] + (1 + site[:, None]) * rng.normal(size=(len(y), 400)) + site[:, None]
    x[:, 0] += 2 * y * site
    who = np.repeat(np.arange(len(y)), visits)
    rows = replace(rows_of(x[who], y[who], site[who]), group=torch.tensor(who))
    p_values = DomainRegression(rows).on_label(rows.x[..., None]).p_values()
    assert p_values[0] < 1e-9
    assert 0.005 < (p_values[1:] < 0.05).mean() < 0.08


def test_a_hospital_with_six_healthy_patients_is_tested_at_the_stated_level():
    def check(seed, slope):
        rng, site = np.random.default_rng(seed), np.repeat([0, 1], [400, 100])
        y = np.r_[np.arange(400) % 2, np.arange(100) >= 6]
        score = np.where(site, slope, 1) * (y - 0.5) + rng.normal(size=len(y))
        logits = np.stack([0 * score, score], 1)
        return compare_slopes(torch.tensor(logits), rows_of(logits, y, site))

    assert np.mean([check(seed, 1).p_value < 0.05 for seed in range(100)]) <= 0.1
    assert check(0, -1.5).p_value < 0.001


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


def test_a_domain_whose_classes_are_nearly_separated_costs_no_power():
    rng, domain, found = np.random.default_rng(100), np.arange(1_500) % 3, []
    for _ in range(20):
        cause = rng.normal(0, 1.4, 1_500)
        y = cause + rng.normal(0, 0.6, 1_500) > 0
        shortcut = np.array([2.5, 1, 0])[domain] * (2 * y - 1) + rng.normal(size=1_500)
        p = special.expit(2.8 * cause + 1.1 * shortcut)
        found.append(check_invariance(np.c_[1 - p, p], y, domain).p_value < 0.001)
    assert sum(found) >= 16
