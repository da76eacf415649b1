"""What every training loop stands on."""

import itertools
import math
import sys
from concurrent.futures import CancelledError

import pytest
import torch

from cmbrl.nn.adam import AdamW
from cmbrl.nn.mlp import MLP
from cmbrl.progress import meanwhile, progress
from cmbrl.runtime import no_denormals, torch_stream
from tests.support import call


def test_adamw_takes_the_steps_of_pytorchs_class():
    x, rates = torch.randn(16, 3, generator=torch_stream(1)), [0.1, 0.02]
    own, theirs = (MLP([3, 4, 2], torch_stream(0)) for _ in range(2))
    unused = torch.ones(2, requires_grad=True)
    optimizer = AdamW([own.weights, [unused, *own.biases]], weight_decay=0.3)
    groups = [{"params": theirs.weights, "lr": rates[0]}, {"params": theirs.biases, "lr": rates[1]}]
    reference = torch.optim.AdamW(groups, weight_decay=0.3)
    for _ in range(10):
        reference.zero_grad()
        for network in (own, theirs):
            network(x).square().mean().backward()
        optimizer.step(rates)
        reference.step()
    torch.testing.assert_close(own.state_dict(), theirs.state_dict())
    assert unused.tolist() == [1, 1]


def test_the_default_training_imports_neither_the_compiler_nor_scipys_statistics():
    script = """
import sys
from cmbrl.data.prepare import prepare
from cmbrl.data.sources import load_dataset
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.training import train
steps = {"latent.steps": 2, "blanket.max_steps": 2, "predictor.max_steps": 2}
params = override(Params(device="cpu"), {"data.rows": 200, **steps})
train(prepare(load_dataset(params.data, 0), params), params)
print("loaded:", sorted({"torch._dynamo", "scipy.stats"} & set(sys.modules)))
"""
    assert "loaded: []" in call(sys.executable, "-c", script)


def test_the_caller_gets_its_denormal_numbers_back():
    with no_denormals():
        with no_denormals():
            pass
        inside = math.ulp(0) * 2 > 0
    assert (inside, math.ulp(0) * 2 > 0) == (False, True)


def test_work_in_the_background_ends_with_an_interrupted_caller():
    with meanwhile(lambda: sum(progress(range(5), "short"))) as short:
        assert short.result() == 10
    endless = progress(itertools.count(), "endless")
    with pytest.raises(KeyboardInterrupt), meanwhile(lambda: sum(endless)) as long:
        raise KeyboardInterrupt
    assert isinstance(long.exception(), CancelledError)
