"""With device cuda, no step puts a tensor on the wrong device. No real GPU is used."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import safetensors.torch
import torch

from cmbrl import CMBRLClassifier, CMBRLRegressor, gpu_check, load
from cmbrl.datasets.synthetic import planted_table
from cmbrl.nn import training as loops
from cmbrl.nn.optimizers import AdamW
from cmbrl.params.schema import Method
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import torch_generator
from tests.library.simulated_gpu import simulated_gpu

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TABLE = planted_table(0, rows=200, columns=6)
X, Y, DOMAIN = (values[TABLE.seen] for values in (TABLE.x, TABLE.y, TABLE.domain))
WEIGHTED = {"sample_weight": np.linspace(0.5, 2, len(Y)), "groups": np.arange(len(Y)) // 2}
TINY = {
    "latent": {"steps": 10, "hidden": 8},
    "blanket.max_steps": 10,
    "predictor": {"max_steps": 10, "hidden": 8},
    "inference.steps": 2,
}


def breaches_of(method, folder, params=None, numbers=False, **given):
    kind, y = (CMBRLRegressor, X.iloc[:, 0] + Y) if numbers else (CMBRLClassifier, Y)
    with simulated_gpu() as breaches:
        model = kind(method, params=TINY | (params or {}), device="cuda", random_state=0)
        model.fit(X, y, DOMAIN, **given).adapt(X[:60], y[:60]).evaluate(X[:60], y[:60])
        model.explain(X[:2]), model.transform(X[:2]), model.audit(X[:60])
        model.save(folder)
    assert len(load(folder, "cpu").predict(X[:2])) == 2
    return breaches


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("cmbrl", WEIGHTED),
        ("cmbrl", {"params": {"latent.encoder": "x"}, "nuisance": X["shortcut"].to_numpy() > 0}),
        ("cmbrl-paper", {"numbers": True}),
        ("irm", WEIGHTED),
    ],
)
def test_every_tensor_is_where_it_belongs(method, options, tmp_path):
    assert breaches_of(method, tmp_path, **options) == set()


@pytest.mark.slow
@pytest.mark.parametrize("method", get_args(Method))
def test_so_it_is_for_every_method(method, tmp_path):
    assert breaches_of(method, tmp_path, {"predictor.warm_up": 3}, **WEIGHTED) == set()


def test_so_it_is_in_fine_tuning():
    with simulated_gpu() as breaches:
        gpu_check.CHECKS["fine-tuning with SWAD"]("cuda")
    assert breaches == set()


def test_weights_that_stay_on_the_cpu_are_found(tmp_path, monkeypatch):
    move = Rows.to
    monkeypatch.setattr(Rows, "to", lambda rows, to: replace(move(rows, to), weight=rows.weight))
    assert any("mixes devices" in breach for breach in breaches_of("erm", tmp_path, **WEIGHTED))


@pytest.mark.parametrize(
    ("breach", "rule"),
    [
        (lambda gpu: gpu.numpy(), "NumPy on the GPU"),
        (lambda gpu: torch.ones(2)[gpu > 0], "an index on the GPU"),
        (lambda gpu: gpu[:1].exp() + torch.ones(1), "add mixes devices"),
        (lambda gpu: gpu.normal_(generator=torch.Generator()), "a generator of another device"),
    ],
)
def test_each_rule_can_fail(breach, rule):
    with simulated_gpu() as breaches:
        breach(torch.ones(2).to("cuda"))
    assert breaches == {f"elsewhere: {rule}"}


def test_a_checkpoint_of_a_gpu_goes_on_with_a_cpu(tmp_path, monkeypatch):
    def steps(network, generator):
        optimizer = AdamW([network.parameters()], [0.1], 0)
        return loops.resumable_steps("", 5, network, optimizer, generator)

    monkeypatch.setattr(loops, "INTERVAL_SECONDS", 0)
    first, second, generator = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), torch_generator(0)
    with loops.checkpoints_in(tmp_path):
        assert 3 in steps(first, torch_generator(0))
        stored = safetensors.torch.load((path := tmp_path / "checkpoint.safetensors").read_bytes())
        stored["generator"] = torch.zeros(16, dtype=torch.uint8)  # CUDA keeps a seed and an offset.
        safetensors.torch.save_file(stored, path)
        assert list(steps(second, generator)) == [3, 4, 5]
    assert second.weight == first.weight
    assert generator.initial_seed() != torch_generator(0).initial_seed()
