"""Each objective on a case where its defining property shows."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import cross_entropy

from cmbrl import CMBRLClassifier, load
from cmbrl.learners.base import cross_validate
from cmbrl.learners.objectives.objective import Batch, Setting
from cmbrl.learners.objectives.risks import Team
from cmbrl.learners.objectives.training import OBJECTIVES
from cmbrl.nn.mlp import MLP
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.tuning import choose_learner
from cmbrl.utils.folds import Folds
from cmbrl.utils.runtime import torch_generator
from tests.support import rows_of

DOMAIN = np.arange(4_000) % 2


def trained(name, rows, **settings):
    params = PredictorParams(
        objective=name, **{"hidden": 16, "max_steps": 300, "folds": 2, **settings}
    )
    return cross_validate(choose_learner(params, "classification"), rows, Folds(rows, 2, 0), 0)


def two_bits():
    """The first column agrees with y 75% of the time, the second 90% or 80%, by domain."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=len(DOMAIN))
    flipped = rng.random((2, len(y))) < np.stack([0.25 + 0 * y, 0.1 + 0.1 * DOMAIN])
    return rows_of((2.0 * (y ^ flipped) - 1).T, y, DOMAIN)


@pytest.mark.parametrize(("name", "trusted"), [("erm", 0), ("irm", 1), ("vrex", 1)])
@pytest.mark.slow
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
    turns = objective._turns(network)
    rates = [0.03, 0.005][-len(turns) :]
    optimizers = [
        torch.optim.Adam(t.weights, r, (0.5, 0.9)) for t, r in zip(turns, rates, strict=True)
    ]
    for _ in range(400):
        for turn, optimizer in zip(turns, optimizers, strict=True):
            optimizer.zero_grad()
            turn.loss(network, batch).sum().backward(inputs=turn.weights)
            optimizer.step()
    features = network.features(x)[0].detach().numpy()
    assert LogisticRegression().fit(features, y).score(features, y) > 0.95
    cells = np.array([[features[(domain == d) & (y == c)].mean(0) for c in (0, 1)] for d in (0, 1)])
    return np.linalg.norm(cells[0] - cells[1]) / np.linalg.norm(cells[:, 0] - cells[:, 1])


@pytest.mark.parametrize("name", ["coral", "mmd", "dann", "cdann"])
@pytest.mark.slow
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


def test_mldg_scores_one_domain_after_a_step_of_adam_on_the_other():
    rows, network = two_bits(), MLP([2, 2], torch_generator(0), members=1)
    (x, x_test), (y, y_test) = rows.x[:20].chunk(2), rows.y[:20].chunk(2)
    weight, bias = (part[0] for part in network.parameters())
    risk = cross_entropy(x @ weight + bias, y)
    steps = [0.05 * gradient.sign() for gradient in torch.autograd.grad(risk, [weight, bias])]
    after = cross_entropy(x_test @ (weight - steps[0]) + bias - steps[1], y_test)
    batch = Batch(rows.x[None, :20], rows.y[None, :20], torch.arange(2), 1, torch_generator(0))
    found = OBJECTIVES["mldg"](network, Setting(0.5, 0, 2, 0, 0.05))(network, batch)
    torch.testing.assert_close(found[0], risk + 0.5 * after)


def test_rsc_scores_a_network_without_the_feature_that_it_leans_on():
    """Of two predictors that are equally right, it prefers the one that uses all its features."""
    y = torch.arange(60)[None] % 2
    x = torch.nn.functional.one_hot(y).repeat_interleave(3, 2) * torch.linspace(1, 2, 60)[:, None]
    batch, losses = Batch(x, y, torch.arange(2), 1, torch_generator(0)), []
    for head in (torch.tensor([2.98, 0.01, 0.01]), torch.tensor([1.02, 0.99, 0.99])):
        weights = [torch.eye(6), torch.block_diag(head, head).T]
        network = MLP.of_layers((w[None], torch.zeros(1, 1, w.shape[1])) for w in weights)
        rsc = partial(OBJECTIVES["rsc"](network, Setting(1 / 6, 0, 2, 0)), network)
        losses.append((batch.risks(network(x)).mean().item(), rsc(batch).item()))
    (plain, leaning), (same, spread) = losses
    assert plain == pytest.approx(same)
    assert leaning > 5 * spread


def test_sagnet_forgives_a_head_that_reads_the_content_and_not_one_that_reads_the_style():
    """The label shows in which feature is larger, and in the mean of the two."""
    y = torch.arange(200)[None] % 2
    x = torch.nn.functional.one_hot(y) + 4.0 * y[..., None]
    batch, losses = Batch(x, y, torch.arange(2), 1, torch_generator(0)), []
    for head, bias in (([-10.0, 10.0], 0.0), ([2.5, 2.5], -12.5)):
        last = torch.tensor([[0.0, 0.0], head]).T[None], torch.tensor([[[0, bias]]])
        network = MLP.of_layers([(torch.eye(2)[None], torch.zeros(1, 1, 2)), last])
        sagnet = OBJECTIVES["sagnet"](network, Setting(0.1, 0, 2, 0))
        for weight in sagnet.parameters():
            weight.detach().zero_()
        assert batch.risks(network(x)).mean() < 1e-3
        # The style's head now guesses evenly, which costs it and its adversary log 2 each.
        losses.append(sagnet(network, batch).item() - 1.1 * np.log(2))
    assert losses[0] == pytest.approx(0, abs=1e-3)
    assert losses[1] > 0.5


@pytest.mark.parametrize("name", ["f-irm", "v-irm"])
def test_each_player_of_a_game_answers_for_its_own_domain(name):
    """The team starts at 0, so a player's loss is its domain's mean of y squared."""
    x = np.random.default_rng(0).normal(size=(len(DOMAIN), 2))
    rows = rows_of(x, x[:, 0] + x[:, 1] * (2 * DOMAIN - 0.5), DOMAIN)
    setting, generator = Setting(0.6, 0, 2, 0), torch_generator(0)
    network = OBJECTIVES[name]._network(MLP([2, 8, 8, 1], generator, members=1), setting)
    game, order = OBJECTIVES[name](network, setting), rows.u.argsort(descending=True)
    batch = Batch(rows.x[None, order], rows.y[None, order], torch.tensor([1, 0]), 1, generator)
    for domain, turn in enumerate(game._turns(network)[-2:]):
        own = rows.y[rows.u == domain].square().mean()
        assert turn.loss(network, batch).item() == pytest.approx(own.item(), rel=1e-4)
        assert turn.weights == list(game.team.players[domain].parameters())


@pytest.mark.slow
def test_a_game_is_kept_as_it_was_when_it_gave_up_the_shortcut():
    rows = two_bits()
    for name, low, high in (("erm", 0.8, 0.9), ("f-irm", 0.2, 0.7), ("v-irm", 0.2, 0.7)):
        fit = trained(name, rows, weight=0.6, learning_rate=0.03, max_steps=600)
        assert low < (fit.out_of_fold.argmax(1) == rows.y).float().mean() < high, name


@pytest.mark.parametrize("shared", [False, True])
def test_a_team_is_stored_as_one_perceptron_with_its_outputs(shared):
    generator = torch_generator(0)
    team = Team(MLP([3, 5, 5, 2], generator, members=2), Setting(0.6, 0, 3, 0), shared)
    for weight in team.parameters():
        weight.detach().normal_(generator=generator)
    x = torch.randn(2, 7, 3, generator=generator)
    torch.testing.assert_close(team.joined()(x), team(x))


@pytest.mark.slow
def test_causalrep_ignores_columns_that_a_common_cause_explains():
    """Six columns repeat a confounder, and the seventh causes y as strongly."""
    rng = np.random.default_rng(0)
    confounder, cause = rng.normal(size=(2, len(DOMAIN)))
    x = np.c_[confounder[:, None] + rng.normal(0, 0.1, (len(DOMAIN), 6)), cause]
    rows, probes = (
        rows_of(x, confounder + cause, DOMAIN),
        torch.tensor([[1.0] * 6 + [0], [0] * 6 + [1]]),
    )

    def slopes(name):
        settings = {"weight": 100, "warm_up": 300, "max_steps": 600, "learning_rate": 0.02}
        outputs = trained(name, rows, **settings).ensemble.outputs
        return ((outputs(probes) - outputs(-probes))[:, 0] / 2).tolist()

    assert slopes("erm") == pytest.approx([1, 1], abs=0.1)
    assert slopes("causalrep") == pytest.approx([0, 1], abs=0.35)


def test_ctrans_gives_the_transported_probability():
    """x agrees with y 80% of the time. Beside an x' that agrees with x, p(y) is 0.64 / 0.68, and
    beside one that does not it is a half. Their mean is 0.72."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=len(DOMAIN))
    x = np.tile(2.0 * (y ^ (rng.random(len(y)) < 0.2))[:, None] - 1, 8)
    outputs = trained("ctrans", rows_of(x, y, DOMAIN), warm_up=200, max_steps=500).ensemble.outputs
    found = outputs(torch.tensor([[-1.0] * 8, [1.0] * 8])).softmax(1)[:, 1]
    assert found.tolist() == pytest.approx([0.28, 0.72], abs=0.035)


@pytest.mark.parametrize("name", ["arm", "mtl"])
@pytest.mark.slow
def test_arm_and_mtl_read_a_domains_offset_from_the_batch_and_say_so(name, tmp_path):
    """y says whether x is above its domain's mean, which no row shows alone."""
    rng, domain = np.random.default_rng(0), np.arange(1_800) % 6
    own = rng.normal(size=(len(domain), 1))
    model = CMBRLClassifier(name, params={"predictor.max_steps": 400}, random_state=0)
    model.fit(own + domain[:, None], own[:, 0] > 0, domain).save(tmp_path)
    for offset in (0.5, 4.5):
        assert load(tmp_path).score(own + offset, own[:, 0] > 0) > 0.85
    assert "depends on the other rows" in (tmp_path / "predictor.json").read_text()
