"""Each objective on a case where its defining property shows."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import cross_entropy

from cmbrl.learners.choice import choose_learner
from cmbrl.learners.objectives.objective import Batch, Setting
from cmbrl.learners.objectives.perturbation import INNER_RATE
from cmbrl.learners.objectives.training import OBJECTIVES
from cmbrl.nn.folds import Folds
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import PredictorParams
from cmbrl.runtime import torch_generator
from tests.support import rows_of

DOMAIN = np.arange(4_000) % 2


def trained(name, rows, **settings):
    params = PredictorParams(
        objective=name, **{"hidden": 16, "max_steps": 300, "folds": 2, **settings}
    )
    return choose_learner(params, "classification").fit(rows, Folds(rows, 2, 0), 0)


def two_bits():
    """The first column agrees with y 75% of the time, the second 90% or 80%, by domain."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=len(DOMAIN))
    flipped = rng.random((2, len(y))) < np.stack([0.25 + 0 * y, 0.1 + 0.1 * DOMAIN])
    return rows_of((2.0 * (y ^ flipped) - 1).T, y, DOMAIN)


@pytest.mark.parametrize(("name", "trusted"), [("erm", 0), ("irm", 1), ("vrex", 1)])
def test_irm_and_vrex_trust_the_stable_column_and_choose_after_the_warm_up(name, trusted):
    fit = trained(name, two_bits(), weight=1e4, warm_up=100, batch_size=4_096, max_steps=500)
    assert fit.ensemble.outputs(torch.tensor([[1.0, -1.0]])).argmax() == trusted
    assert name == "erm" or fit.curve[0]["step"] > 100


@pytest.mark.parametrize(("name", "wanted"), [("erm", -1 / 3), ("minmax", 0), ("groupdro", 0)])
def test_the_robust_methods_minimise_the_worst_domains_risk(name, wanted):
    """y is -1, -1 and 1 in the three domains, and x says nothing."""
    network, y = MLP([1, 1], torch_generator(0), members=1), torch.tensor([[-1.0, -1.0, 1.0]])
    batch = Batch(torch.zeros(1, 3, 1), y, torch.arange(3), 1, torch_generator(0))
    objective = OBJECTIVES[name](network, Setting(0.05, 0, 3, 0)) if name != "erm" else None
    optimizer = torch.optim.SGD(network.parameters(), 0.02)
    for _ in range(400):
        optimizer.zero_grad()
        loss = objective(network, batch) if objective else batch.risks(network(batch.x))
        loss.mean().backward()
        optimizer.step()
    assert network(batch.x).mean().item() == pytest.approx(wanted, abs=0.05)


def shifted_features(name):
    """How far the domains' features lie apart, after training on a column that tells them."""
    rng, generator = np.random.default_rng(0), torch_generator(0)
    domain, y = np.repeat([0, 1], 64), rng.integers(2, size=128)
    x = rows_of(rng.normal(size=(128, 2)) / 3 + np.stack([2 * y - 1, 2 * domain - 1], 1), y).x[None]
    network = MLP([2, 8, 2], generator, members=1)
    batch = Batch(x, torch.tensor(y)[None], torch.arange(2), 1, generator)
    objective = OBJECTIVES[name or "coral"](network, Setting(3.0 * bool(name), 0, 2, 0))
    groups = [{"params": network.parameters()}, {"params": objective.parameters(), "lr": 0.03}]
    optimizer = torch.optim.Adam(groups, 0.005, betas=(0.5, 0.9))
    for _ in range(400):
        optimizer.zero_grad()
        objective(network, batch).sum().backward()
        optimizer.step()
    features = network.features(x)[0].detach().numpy()
    assert LogisticRegression().fit(features, y).score(features, y) > 0.95
    cells = np.array([[features[(domain == d) & (y == c)].mean(0) for c in (0, 1)] for d in (0, 1)])
    return np.linalg.norm(cells[0] - cells[1]) / np.linalg.norm(cells[:, 0] - cells[:, 1])


@pytest.mark.parametrize("name", ["coral", "mmd", "dann", "cdann"])
def test_the_aligning_methods_hide_the_domain_and_keep_the_label(name):
    assert shifted_features(name) < shifted_features(None) / 2


def test_mixup_predicts_a_blend_between_the_classes():
    y = np.random.default_rng(0).integers(2, size=len(DOMAIN))
    rows, between = rows_of(2.0 * y[:, None] - 1, y, DOMAIN), torch.tensor([[-0.5], [0.5]])
    plain, mixed = (
        trained(name, rows, weight=1.0).ensemble.outputs(between).softmax(1)[:, 1].tolist()
        for name in ("erm", "mixup")
    )
    assert mixed == pytest.approx([0.25, 0.75], abs=0.1)
    assert plain == pytest.approx([0, 1], abs=0.05)


def test_mldg_scores_one_domain_after_a_step_on_the_other():
    rows, network = two_bits(), MLP([2, 2], torch_generator(0), members=1)
    (x, x_test), (y, y_test) = rows.x[:20].chunk(2), rows.y[:20].chunk(2)
    weight, bias = (part[0] for part in network.parameters())
    risk = cross_entropy(x @ weight + bias, y)
    steps = [INNER_RATE * gradient for gradient in torch.autograd.grad(risk, [weight, bias])]
    after = cross_entropy(x_test @ (weight - steps[0]) + bias - steps[1], y_test)
    batch = Batch(rows.x[None, :20], rows.y[None, :20], torch.arange(2), 1, torch_generator(0))
    found = OBJECTIVES["mldg"](network, Setting(0.5, 0, 2, 0))(network, batch)
    torch.testing.assert_close(found[0], risk + 0.5 * after)


def test_rsc_scores_a_network_without_the_feature_that_it_leans_on():
    """Of two predictors that are equally right, it prefers the one that uses all its features."""
    y = torch.arange(60)[None] % 2
    x = torch.nn.functional.one_hot(y).repeat_interleave(3, 2) * torch.linspace(1, 2, 60)[:, None]
    batch, losses = Batch(x, y, torch.arange(2), 1, torch_generator(0)), []
    for head in (torch.tensor([2.98, 0.01, 0.01]), torch.tensor([1.02, 0.99, 0.99])):
        weights = [torch.eye(6), torch.block_diag(head, head).T]
        state = {f"weights.{i}": weight[None] for i, weight in enumerate(weights)}
        network = MLP.from_state(
            state | {"biases.0": torch.zeros(1, 1, 6), "biases.1": torch.zeros(1, 1, 2)}
        )
        rsc = partial(OBJECTIVES["rsc"](network, Setting(1 / 6, 0, 2, 0)), network)
        losses.append((batch.risks(network(x)).mean().item(), rsc(batch).item()))
    (plain, leaning), (same, spread) = losses
    assert plain == pytest.approx(same)
    assert leaning > 5 * spread
