"""Backbones from transformers, from a file with a tag, and a user's own module."""

import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image
from torch import nn

from cmbrl import CMBRLClassifier, InputError, load
from cmbrl.inputs.hub import model_folder
from cmbrl.inputs.images.backbone import ImageBackbone, load_backbone
from cmbrl.utils.runtime import CPU, fast_bfloat16
from tests.support import QUICK, write_images

SMALL = QUICK | {"images.side": 16}
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VISION = TINY | {"image_size": 16, "patch_size": 8}
TRANSFORMERS = {
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1])
    ),
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
}


@pytest.fixture
def photos(tmp_path):
    paths = sorted(write_images(tmp_path / "photos").rglob("*.png"))
    return paths, [path.parent.name for path in paths]


def layers():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.AdaptiveAvgPool2d(1))


@pytest.mark.parametrize("steps", [0, 2])
def test_a_module_is_copied_and_stored_without_a_pickle(steps, photos, tmp_path):
    module = layers()
    before = module[0].weight.clone()
    params = SMALL | {"images.finetune_steps": steps, "images.finetune_batch_size": 2}
    model = CMBRLClassifier("linear", backbone=module, params=params).fit(*photos)
    model.save(tmp_path / "model")
    assert model.score(*photos) > 0.8
    assert module.training
    assert module[0].weight.requires_grad
    assert module[0].weight.equal(before)
    found = load(tmp_path / "model").predict_proba(photos[0])
    np.testing.assert_array_equal(found, model.predict_proba(photos[0]))
    assert repr(load(tmp_path / "model").backbone) == repr(module)


def test_a_module_that_cannot_read_the_images_is_named(photos):
    with pytest.raises(InputError, match=r"Linear cannot read images of 16 pixels.*images\.side"):
        CMBRLClassifier(backbone=nn.Linear(5, 2), params=SMALL).fit(*photos)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformers_model_gives_what_its_classifier_reads(name, photos, tmp_path):
    network, read = TRANSFORMERS[name]().eval(), []
    network.save_pretrained(tmp_path / name)
    published = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": {"shortest_edge": 16}}
    (tmp_path / name / "preprocessor_config.json").write_text(json.dumps(published))
    images = torch.rand(2, 3, 16, 16)
    network.classifier.register_forward_pre_hook(
        lambda _, inputs: read.append(inputs[0].flatten(1))
    )
    network((images - 0.5) / 0.25)
    assert_alike(load_backbone(str(tmp_path / name))(images), read[0])

    for backbone in (tmp_path / name, network):
        model = CMBRLClassifier("linear", backbone=backbone, params=SMALL).fit(*photos)
        model.save(tmp_path / "model")
        assert load(tmp_path / "model").score(*photos) == model.score(*photos) > 0.8


def test_a_pooler_is_read_only_if_it_was_trained(tmp_path):
    classifier, images = TRANSFORMERS["vit"](), torch.rand(4, 3, 16, 16)
    classifier.save_pretrained(tmp_path / "classifier")
    module = transformers.AutoModel.from_pretrained(tmp_path / "classifier")
    wanted = load_backbone(str(tmp_path / "classifier"))(images)
    assert load_backbone(module)(images).equal(wanted)

    nn.init.ones_(module.layernorm.bias)  # As if all but the pooler had been trained further.
    module.save_pretrained(tmp_path / "saved again")
    assert_alike(load_backbone(str(tmp_path / "saved again"))(images), wanted + 1)
    nn.init.ones_(module.pooler.dense.bias)
    assert_alike(load_backbone(module)(images), module.pooler((wanted + 1)[:, None]))


@pytest.mark.parametrize("library", ["module", "transformers", "timm"])
def test_a_backbone_with_shared_layers_is_stored(library, tmp_path):
    if library == "timm":  # CoaT's blocks share their encodings of position.
        path = tmp_path / "coat_lite_tiny.safetensors"
        weights = timm.create_model(path.stem).state_dict()
        safetensors.torch.save_file({key: value.clone() for key, value in weights.items()}, path)
        backbone = load_backbone(str(path))
    elif library == "transformers":
        module = transformers.ViTModel(transformers.ViTConfig(**VISION | {"num_hidden_layers": 2}))
        blocks = next(part for part in module.modules() if isinstance(part, nn.ModuleList))
        blocks[1] = blocks[0]
        backbone = load_backbone(module)
    else:
        first, second = nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 3)
        second.weight = first.weight
        backbone = load_backbone(nn.Sequential(first, second, first), 16)
    backbone.save(tmp_path / "stored")
    loaded, images = ImageBackbone.load(tmp_path / "stored", ()), torch.rand(2, 3, *backbone.size)
    assert loaded(images).equal(backbone(images))
    assert len([*loaded.parameters()]) == len([*backbone.parameters()])


def assert_alike(found, wanted):
    assert (found - wanted).norm() / wanted.norm() < (0.05 if fast_bfloat16(CPU) else 1e-4)


SQUARE = {"height": 16, "width": 16}
CROPPED = {"size": {"shortest_edge": 20}, "crop_size": SQUARE}
PUBLISHED = {
    "CLIP": ({"text_config": TINY, "vision_config": VISION}, "CLIP", CROPPED),
    "Siglip": ({"text_config": TINY, "vision_config": VISION}, "Siglip", {"size": SQUARE}),
    "Dinov2": (VISION | {"image_size": 64}, "Bit", CROPPED),
    "Dinov2WithRegisters": (VISION | {"image_size": 64}, "Bit", CROPPED),
    "IJepa": (VISION, "ViT", {"size": SQUARE, "do_normalize": False}),
    "ViTMAE": (VISION | {"initializer_range": 0.5}, "ViT", {"size": SQUARE}),
    "ResNet": ({"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}, "MobileViT", CROPPED),
}
"""For each kind of model: its settings, a kind of image processor, and the settings of that."""


@pytest.mark.parametrize("kind", PUBLISHED)
def test_a_transformers_model_gets_what_its_image_processor_gives(kind, tmp_path):
    """MobileViT's processor reverses the channels."""
    settings, processor_kind, inputs = PUBLISHED[kind]
    config = getattr(transformers, f"{kind}Config")(**settings)
    torch.manual_seed(0)
    network = getattr(transformers, f"{kind}Model")(config).eval()
    processor = getattr(transformers, f"{processor_kind}ImageProcessor")(**inputs)
    for part in (network, processor):
        part.save_pretrained(tmp_path / "published")
    network.config.mask_ratio, colour = 0.0, (250, 120, 10)
    pixels = processor(Image.new("RGB", (30, 30), colour), return_tensors="pt")["pixel_values"]
    output = getattr(network, "vision_model", network)(pixels)
    tokens = output.last_hidden_state
    wanted = {"IJepa": tokens.mean(1), "ViTMAE": tokens[:, 0]}.get(
        kind, output.get("pooler_output")
    )

    backbone = load_backbone(str(tmp_path / "published"))
    assert backbone.size == (16, 16)
    assert_alike(
        backbone(torch.tensor(colour).view(1, 3, 1, 1).expand(1, 3, 16, 16) / 255),
        wanted.flatten(1),
    )
    backbone.save(tmp_path / "stored")
    images = torch.rand(4, 3, 16, 16)
    assert ImageBackbone.load(tmp_path / "stored", ())(images).equal(backbone(images))
    stored = b"".join(path.read_bytes() for path in (tmp_path / "stored").rglob("*.*"))
    assert tmp_path.name.encode() not in stored


def test_the_cache_key_covers_a_transformers_models_settings(tmp_path):
    network, keys = TRANSFORMERS["vit"](), set()
    for activation in ("gelu", "relu"):
        network.config.hidden_act = activation
        network.save_pretrained(tmp_path)
        keys.add(load_backbone(str(tmp_path)).checksum)
    assert len(keys) == 2


def test_local_timm_weights_keep_the_normalisation_of_their_tag(tmp_path):
    path = tmp_path / "mobilenetv3_large_100.miil_in21k_ft_in1k.safetensors"
    safetensors.torch.save_file(timm.create_model(path.stem).state_dict(), path)
    spec = load_backbone(str(path)).spec
    assert (spec.mean, spec.std) == ([0, 0, 0], [1, 1, 1])


def test_a_model_that_was_downloaded_opens_while_the_hub_answers_with_an_error(
    tmp_path, monkeypatch
):
    def fail(*arguments, **options):
        raise OSError("404")

    snapshot = tmp_path / "models--owner--name/snapshots/abc"
    for name, text in {"snapshots/abc/model.safetensors": "", "refs/main": "abc"}.items():
        (path := snapshot.parents[1] / name).parent.mkdir(parents=True)
        path.write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", fail)
    assert model_folder("owner/name") == snapshot
    with pytest.raises(InputError, match="Cannot download"):
        model_folder("owner/other")


def test_transformers_weights_may_have_any_name_beside_their_config(tmp_path):
    transformers.Dinov2Model(transformers.Dinov2Config(**VISION)).save_pretrained(tmp_path / "a")
    images = torch.rand(2, 3, 16, 16)
    wanted = load_backbone(str(tmp_path / "a"))(images)
    renamed = (tmp_path / "a/model.safetensors").rename(tmp_path / "a/mine.safetensors")
    load_backbone(str(renamed)).save(tmp_path / "stored")
    assert ImageBackbone.load(tmp_path / "stored", ())(images).equal(wanted)
