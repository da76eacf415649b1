import shutil

import pytest
import torch

from cmbrl import InputError
from cmbrl.inputs.images.backbone import load_backbone
from cmbrl.inputs.images.decode import ImageLoader, decode, file_bytes
from cmbrl.inputs.images.folders import find_images
from cmbrl.utils.runtime import CPU, fast_bfloat16
from tests.support import write_images

TOLERANCE = {"atol": 0.1 if fast_bfloat16(CPU) else 1e-3, "rtol": 0}


def test_an_interrupted_extraction_resumes_and_moved_files_are_not_read_again(
    backbone_file, tmp_path, monkeypatch
):
    monkeypatch.setenv("CMBRL_CACHE", str(tmp_path / "cache"))
    backbone, folder, seen = (
        load_backbone(str(backbone_file), 32),
        write_images(tmp_path / "a", 8),
        [],
    )
    assert backbone.features

    def count(_, inputs):
        seen.append(len(inputs[0]))
        if len(seen) == 2:
            raise KeyboardInterrupt

    def features(folder):
        return backbone.embed(ImageLoader(list(find_images(folder).paths)), CPU)

    backbone.register_forward_pre_hook(count)
    with pytest.raises(KeyboardInterrupt):
        features(folder)
    found = features(folder)
    assert features(shutil.copytree(folder, tmp_path / "b")).equal(found)
    assert seen == [16] * 4
    last = decode(file_bytes(find_images(folder).paths[-1]), (32, 32))
    torch.testing.assert_close(found[-1:], backbone(last[None]), **TOLERANCE)


def test_the_cache_key_covers_the_weights_and_the_size(backbone_file):
    first, same, changed, larger = (load_backbone(str(backbone_file), s) for s in (32, 32, 32, 64))
    next(changed.parameters())[0, 0, 0, 0] += 1
    assert first.checksum == same.checksum
    assert len({backbone.checksum for backbone in (first, changed, larger)}) == 3


@pytest.mark.parametrize(
    ("name", "message"), [("resnet05", "no backbone.*Did you mean"), ("weights.pth", "is a pickle")]
)
def test_a_bad_backbone_is_named(name, message):
    with pytest.raises(InputError, match=message):
        load_backbone(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["facebook/dinov2-small", "resnet18.a1_in1k", "microsoft/resnet-50"]
)
def test_pretrained_features_equal_their_publishers(name):
    """This downloads the weights."""
    backbone = load_backbone(name)
    images = torch.rand(2, 3, *backbone.size, generator=torch.Generator().manual_seed(0))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    with torch.no_grad():
        if "/" in name:
            from transformers import AutoModel

            wanted = AutoModel.from_pretrained(name)((images - mean) / std).pooler_output.flatten(1)
        else:
            from timm import create_model

            wanted = create_model(name, pretrained=True, num_classes=0).eval()(
                (images - mean) / std
            )
    assert (backbone(images) - wanted).norm() / wanted.norm() < TOLERANCE["atol"]
