"""A CUDA graph repeats the kernels of one step on the same memory, and runs no Python.

Here the CPU's operators are recorded and repeated in that way. A Python number that changes between
steps would stay as it was recorded, so the weights would differ from those of plain training.
"""

from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cmbrl.blanket.entropy import EntropyTest
from cmbrl.blanket.heldout import train_masked
from cmbrl.latent.priors import PRIORS
from cmbrl.latent.vae import VAE, Architecture, context_of, train_vae
from cmbrl.learners.base import cross_validate
from cmbrl.learners.objectives.training import OBJECTIVES
from cmbrl.nn import training as replay
from cmbrl.params.schema import LatentParams, PredictorParams
from cmbrl.predictor.tuning import choose_learner
from cmbrl.utils.folds import Folds
from cmbrl.utils.runtime import torch_generator
from tests.support import rows_of

STEPS = 12
NEED_THE_HOST = {
    "_local_scalar_dense",
    "lift_fresh",
    "nonzero",
    "masked_select",
    "bincount",
    "equal",
}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, leaves = func.overloadpacket.__name__, tree_leaves(args[1:2])
        assert name not in NEED_THE_HOST, f"{name} needs the host"
        assert name != "index" or all(i is None or i.dtype != torch.bool for i in leaves)
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten" and not func.is_view:
            self.calls.append((func, args, kwargs or {}, tree_leaves(result)))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for func, args, kwargs, old in self.calls * (self.replays > 1):  # Recording took a step.
            for kept, new in zip(old, tree_leaves(func(*args, **kwargs)), strict=True):
                if kept is not new and kept is not None:
                    kept.data.copy_(new)


@pytest.fixture
def both_ways(monkeypatch):
    """Gives what a training returns when run plainly, and when replayed."""
    recordings = []

    def capture(step, generator):
        recordings.append(Recording())
        with recordings[-1]:
            step()
        return recordings[-1].replay

    def run(train):
        plain = train()
        monkeypatch.setattr(replay, "uses_graphs", lambda device: True)
        monkeypatch.setattr(replay, "_on_side_stream", lambda step: step())
        monkeypatch.setattr(replay, "capture", capture)
        replayed = train()
        assert recordings[-1].replays == STEPS - replay.EAGER_STEPS
        return plain, replayed

    return run


def some_rows(numbers=False):
    x = np.random.default_rng(0).normal(size=(90, 8))
    return rows_of(x, x[:, 0] if numbers else (x[:, 0] > 0).astype(int), np.arange(90) % 3)


def test_the_replay_freezes_a_python_number_and_refuses_a_read(both_ways):
    def count(read=False):
        total, numbers = torch.zeros(()), iter(range(STEPS))
        step = (lambda: total.item()) if read else (lambda: total.add_(next(numbers)))
        take = replay.replayed(step, torch_generator(0))
        for _ in range(STEPS):
            take()
        return total.item()

    assert both_ways(count) == (66, 30)
    with pytest.raises(AssertionError, match="needs the host"):
        count(read=True)


def test_graphs_are_off_unless_asked_for(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.delenv("CMBRL_CUDA_GRAPHS", raising=False)
    assert not replay.uses_graphs(gpu)
    monkeypatch.setenv("CMBRL_CUDA_GRAPHS", "1")
    assert (replay.uses_graphs(gpu), replay.uses_graphs(torch.device("cpu"))) == (True, False)


@pytest.mark.parametrize(
    ("version", "registers"), [("2.6.0", 1), ("2.13.1", 1), ("2.14.1+cu130", 0)]
)
def test_an_older_torch_is_told_the_generator_before_the_capture(version, registers, monkeypatch):
    cuda, generator = MagicMock(), torch_generator(0)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(torch, "cuda", cuda)
    replay.capture(cuda.step, generator)
    names = [name for name, *_ in cuda.mock_calls]
    assert names[1 : names.index("graph")] == ["CUDAGraph().register_generator_state"] * registers


@pytest.mark.parametrize(("channels", "smooth"), [(None, False), (2, False), (None, True)])
@pytest.mark.parametrize("prior", PRIORS)
def test_the_vaes_step(prior, channels, smooth, both_ways):
    rows = some_rows()
    context, params = context_of(rows), LatentParams(annealing=4, batch_size=16)
    shape = Architecture(8, context.shape[1], 2, 4, 1.0, prior, True, channels, smooth)

    def train():
        vae = VAE(shape, torch_generator(0))
        return train_vae(vae, rows.x, context, STEPS, params, 0), vae.state_dict()

    torch.testing.assert_close(*both_ways(train))


@pytest.mark.parametrize("numbers", [False, True])
@pytest.mark.parametrize("train", [train_masked, EntropyTest.train])
def test_the_step_of_the_tests_predictor(train, numbers, both_ways):
    rows = some_rows(numbers)
    torch.testing.assert_close(*both_ways(lambda: train(rows, Folds(rows, 2, 0), STEPS, 0)[1]))


@pytest.mark.parametrize("numbers", [False, True])
@pytest.mark.parametrize("name", ["erm", "weighted", *OBJECTIVES])
def test_the_networks_step(name, numbers, both_ways):
    rows = some_rows(numbers)
    if name == "weighted":
        rows = replace(rows, weight=torch.ones(90))
    settings = {"hidden": 8, "max_steps": STEPS, "warm_up": 6, "jitter": 0.1, "blend": 0.1}
    params = PredictorParams(
        objective=name.replace("weighted", "erm"), learning_rate=0.05, **settings
    )

    def train():
        fit = cross_validate(choose_learner(params, "classification"), rows, Folds(rows, 2, 0), 0)
        return fit.curve, fit.out_of_fold

    torch.testing.assert_close(*both_ways(train))
