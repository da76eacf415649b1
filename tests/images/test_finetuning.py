import numpy as np
import pytest
import torch
from PIL import Image

from cmbrl.inputs.images import finetune
from cmbrl.inputs.images.backbone import load_backbone
from cmbrl.inputs.images.finetune import AugmentedBatches
from cmbrl.inputs.images.folders import find_images
from cmbrl.nn import training as loops
from cmbrl.params.schema import ImageParams
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU
from tests.support import write_images


@pytest.fixture
def paths(tmp_path):
    return list(find_images(write_images(tmp_path / "photos", 5)).paths)


def test_a_batch_follows_from_its_step_whichever_process_loads_it(paths, monkeypatch):
    batches, state = (
        AugmentedBatches(paths, list(torch.arange(30).split(10)), 2, 8, 0),
        torch.get_rng_state(),
    )
    monkeypatch.setattr(finetune, "cpu_count", lambda: 2)
    ahead = list(batches.load(range(1, 4), CPU))
    monkeypatch.setattr(finetune, "cpu_count", lambda: 1)
    torch.testing.assert_close(list(batches.load(range(2, 4), CPU)), ahead[1:], atol=0, rtol=0)
    (images, rows), (others, _), _ = ahead
    assert (rows // 10).bincount().tolist() == [2, 2, 2]
    assert images.shape == (6, 3, 8, 8)
    assert 0.5 < images.max() <= 1
    assert not images.equal(others)
    assert torch.get_rng_state().equal(state)


def test_deep_grey_keeps_its_depth_beside_ordinary_images(paths, tmp_path):
    faint = tmp_path / "faint.png"
    Image.fromarray(np.full((12, 12), 60, np.uint16)).save(faint)
    images, rows = AugmentedBatches(
        [str(faint), paths[-1]], list(torch.arange(2).split(1)), 1, 8, 0
    )[1]
    deep, ordinary = images[rows.argsort()]
    assert deep.mean().item() == pytest.approx(60 / 65_535, rel=0.31)
    assert 0.3 < ordinary.mean() < 1


def test_an_image_of_no_weight_teaches_nothing(paths, backbone_file):
    def weights(flipped):
        numbers, backbone = torch.arange(30), load_backbone(str(backbone_file), 16)
        y = (numbers // 5 + (numbers % 2 == flipped)) % 2
        labels = Rows(y, y, numbers // 10, numbers, numbers, 2, [*"abc"], weight=numbers % 2 * 2.0)
        params = ImageParams(finetune_steps=3, finetune_batch_size=4)
        finetune.finetune(backbone, paths, labels, params, 0, CPU)
        return torch.cat([weight.flatten() for weight in backbone.parameters()])

    assert weights(0).equal(plain := weights(-1))
    assert not weights(1).equal(plain)


@pytest.mark.parametrize("swad", [False, True])
def test_a_stopped_fine_tuning_resumes_and_ends_with_the_same_weights(
    swad, paths, backbone_file, tmp_path, monkeypatch
):
    numbers, steps, take_step = torch.arange(30), [], finetune.AdamW.step
    labels = Rows(numbers[:, None], numbers // 5 % 2, numbers // 10, numbers, numbers, 2, [*"abc"])
    params = ImageParams(finetune_steps=6, finetune_batch_size=2, finetune_swad=swad)

    def weights():
        backbone = load_backbone(str(backbone_file), 16)
        finetune.finetune(backbone, paths, labels, params, 0, CPU)
        return backbone.state_dict()

    def stopping_once(optimizer):
        steps.append(None)
        if len(steps) == 4:
            raise KeyboardInterrupt
        take_step(optimizer)

    monkeypatch.setattr(finetune, "MIN_INTERVAL", 2)
    whole = weights()
    monkeypatch.setattr(loops, "INTERVAL_SECONDS", 0)
    monkeypatch.setattr(finetune.AdamW, "step", stopping_once)
    with loops.checkpoints_in(tmp_path / "work"):
        with pytest.raises(KeyboardInterrupt):
            weights()
        torch.testing.assert_close(weights(), whole, atol=0, rtol=0)
    assert len(steps) == params.finetune_steps + 1
