"""What every training loop stands on."""

import itertools
import math
from concurrent.futures import CancelledError

import pytest
import torch

from cmbrl.inputs.images.finetune import SWAD, valley
from cmbrl.nn.optimizers import AdamW
from cmbrl.utils.progress import progress, run_in_background
from cmbrl.utils.runtime import no_denormals


def test_each_group_of_weights_moves_at_its_own_rate():
    """Adam's first step has the size of the rate."""
    fast, slow = (torch.ones(2, requires_grad=True) for _ in range(2))
    optimizer = AdamW([[fast], [slow]], rates := torch.ones(2), weight_decay=0)
    rates.copy_(torch.tensor([0.1, 0.02]))
    (3 * fast - slow).sum().backward()
    optimizer.step()
    assert [*fast.tolist(), *slow.tolist()] == pytest.approx([0.9, 0.9, 1.02, 1.02])
    assert fast.grad is slow.grad is None


def test_an_optimiser_that_forgot_its_moments_takes_a_first_step():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = AdamW([[weight]], [0.1], weight_decay=0)
    for slope in (100, -1):
        (slope * weight).backward()
        optimizer.step()
        for tensor in optimizer.state():
            tensor.zero_()
    assert weight.item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("losses", "start", "stop", "closed"),
    [
        ([5, 4, 3], 2, 3, False),
        ([5, 2, 3, 1, 1, 1, 1.2, 2], 3, 7, False),
        ([3, 1, 1, 1, 2, 2, 0.5, *[1.4] * 5], 1, 7, False),
        ([3, 1, 1, 1, 2, 2, 0.5, *[1.4] * 6], 1, 7, True),
    ],
)
def test_swad_averages_every_step_of_the_valley_and_no_other(losses, start, stop, closed):
    assert valley(losses) == (start, stop, closed)
    weight = torch.zeros(2, 3, 2, 2).to(memory_format=torch.channels_last)
    pattern = torch.arange(24.0).view(weight.shape)
    average, ends = SWAD([weight], len(losses)), []
    for loss in losses:
        for _ in range(2):
            weight += pattern
            average.add_step()
        ends.append(average.add_loss(loss))
    average.set_weights()
    torch.testing.assert_close(weight, pattern * (2 * start + 1 + 2 * stop) / 2)
    assert ends == [False] * (len(losses) - 1) + [closed]


def test_the_caller_gets_its_denormal_numbers_back():
    with no_denormals():
        with no_denormals():
            pass
        inside = math.ulp(0) * 2 > 0
    assert (inside, math.ulp(0) * 2 > 0) == (False, True)


def test_work_in_the_background_ends_with_an_interrupted_caller():
    with run_in_background(lambda: sum(progress(range(5), "short"))) as short:
        assert short.result() == 10
    endless = progress(itertools.count(), "endless")
    with pytest.raises(KeyboardInterrupt), run_in_background(lambda: sum(endless)) as long:
        raise KeyboardInterrupt
    assert isinstance(long.exception(), CancelledError)
