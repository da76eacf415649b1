"""The inner loops beside their floors: a VAE step, a mask, a prediction and an extraction."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness import Bench, Trial
from benchmarks.lab import Lab
from cmbrl.blanket.masked import HIDDEN, MaskedOutputs, masked_input
from cmbrl.inputs.cache import open_cache
from cmbrl.inputs.images.features import BATCH_IMAGES, extract
from cmbrl.inputs.images.folders import find_images
from cmbrl.inputs.images.pretrained import load_backbone
from cmbrl.latent.sizing import architecture_for
from cmbrl.latent.spectrum import Spectrum
from cmbrl.latent.training import train_vae
from cmbrl.latent.vae import VAE, context_of
from cmbrl.nn.mlp import MLP
from cmbrl.params.parse import override
from cmbrl.params.schema import LatentParams, Params
from cmbrl.storage.records import Json
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, one_thread, torch_generator

STEPS, IMAGES = 300, 96
TESTED_ROWS, TESTED_LATENTS = 5_000, 64
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
STEP_VARIANTS = ("default", "batch of 512")
BACKBONES = ("facebook/dinov2-small", "timm/resnet50.a1_in1k")


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class _Products(TorchDispatchMode):
    """Records the matrix products that a block makes, so that they can be run alone."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], torch.Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in PRODUCTS:
            self.calls.append(partial(func, *(arg.detach() for arg in args), **(kwargs or {})))
        return func(*args, **(kwargs or {}))


@one_thread()
def _step(rows: Rows, variant: str) -> Json:
    params = LatentParams(batch_size=512) if variant == "batch of 512" else LatentParams()
    vae = VAE(architecture_for(rows, params, lambda: Spectrum.of(rows, 0)), torch_generator(0))
    context = context_of(rows)

    def train(steps: int) -> None:
        train_vae(vae.requires_grad_(), rows.x, context, steps, params, 0)

    train(3)
    with _Products() as products:
        train(1)
    floor = _seconds(lambda: [call().ndim for call in products.calls * STEPS])
    step = _seconds(partial(train, STEPS))
    return {"time": 1_000 * step / STEPS, "floor": 1_000 * floor / STEPS}


@one_thread()
@torch.no_grad()
def _masks(variant: str) -> Json:
    """The outputs for the fast search's masks, each of which hides one latent."""
    z = torch.randn(TESTED_ROWS, TESTED_LATENTS, generator=torch_generator(0))
    network = MLP([2 * TESTED_LATENTS, HIDDEN, HIDDEN, 2], torch_generator(0), members=1)
    shared, everything = MaskedOutputs(network, z, [len(z)]), frozenset(range(TESTED_LATENTS))

    def from_the_first_layer() -> None:
        for latent in everything:
            shared.outputs(shared.first_layer(everything - {latent}))

    def batched() -> None:
        masks = 1 - torch.eye(TESTED_LATENTS)[:, None]
        for part in z.split(256):
            network(masked_input(part.expand(len(masks), -1, -1), masks).flatten(0, 1), 0)

    work = batched if variant == "one batch" else from_the_first_layer
    return {"time": 1_000 * min(_seconds(work) for _ in range(5)) / TESTED_LATENTS}


def _prediction(lab: Lab, params: Params, mode: str) -> Json:
    model, test = lab.model(params), lab.data(params)[1].test
    model = replace(model, params=override(model.params, {"inference.mode": mode}))
    started = time.perf_counter()
    right = model.outputs(test.x, "cpu").argmax(1) == test.y
    return {
        "time": 1_000 * (time.perf_counter() - started),
        "accuracy": right.float().mean().item(),
    }


@torch.no_grad()
def _extraction(bench: Bench, name: str) -> Json:
    backbone, paths = load_backbone(name), list(find_images(bench.file("PACS")).paths[:IMAGES])
    batch = torch.rand(BATCH_IMAGES["cpu"], 3, *backbone.size)
    backbone(batch)
    assert backbone.features
    floor = _seconds(lambda: [backbone(batch) for _ in range(IMAGES // len(batch))])
    with open_cache(None) as cache:
        whole = _seconds(lambda: extract(paths, backbone, cache, CPU))
    return {"time": 1_000 * whole / IMAGES, "floor": 1_000 * floor / IMAGES}


def trials(bench: Bench) -> Iterator[Trial]:
    """`time` and `floor` are in milliseconds."""
    lab, params = Lab(scores_only=True), bench.params(bench.first_seed, {"device": "cpu"})
    for variant in STEP_VARIANTS:
        step = partial(_step, lab.data(params)[1].training, variant)
        yield Trial({"loop": "step", "variant": variant}, step)
    for variant in ("shared first layer", "one batch"):
        yield Trial({"loop": "mask", "variant": variant}, partial(_masks, variant))
    for mode in ("encoder", "optimize"):
        yield Trial(
            {"loop": "prediction", "variant": mode}, partial(_prediction, lab, params, mode)
        )
    for name in BACKBONES:
        yield Trial({"loop": "extraction", "variant": name}, partial(_extraction, bench, name))
