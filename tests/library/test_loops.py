"""What every training loop stands on."""

import itertools
import math
from concurrent.futures import CancelledError

import pytest
import torch

from cmbrl.nn.schedule import adamw, take_step
from cmbrl.progress import meanwhile, progress
from cmbrl.runtime import no_denormals


def test_each_group_of_weights_moves_at_its_own_rate():
    """Adam's first step has the size of the rate."""
    fast, slow = (torch.ones(2, requires_grad=True) for _ in range(2))
    optimizer = adamw([[fast], [slow]], weight_decay=0)
    (3 * fast - slow).sum().backward()
    take_step(optimizer, [0.1, 0.02])
    assert [*fast.tolist(), *slow.tolist()] == pytest.approx([0.9, 0.9, 1.02, 1.02])
    assert fast.grad is slow.grad is None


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
