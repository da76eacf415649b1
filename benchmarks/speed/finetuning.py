"""Fine-tuning's images per second from PACS's files, beside those of its step on a ready batch."""

import time
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness import Bench, Trial
from cmbrl.inputs.images.finetune import finetune
from cmbrl.inputs.images.folders import find_images
from cmbrl.inputs.images.pretrained import load_backbone
from cmbrl.nn.schedule import adamw, take_step
from cmbrl.params.schema import ImageParams
from cmbrl.storage.records import Json
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import resolve_device

DOMAINS = 3
CASES = (("timm/resnet18.a1_in1k", 96, 8, 60), ("timm/resnet50.a1_in1k", 224, 4, 10))
"""The backbone, its side, the images of each domain in a step, and the steps."""


def _case(bench: Bench, name: str, side: int, batch: int, steps: int) -> Json:
    device = resolve_device(bench.params(0, {}).device)
    paths, backbone = list(find_images(bench.file("PACS")).paths), load_backbone(name, side)
    numbers = torch.arange(len(paths))
    labels = Rows(
        numbers[:, None], numbers % 7, numbers % DOMAINS, numbers, numbers, 7, list("abc")
    )
    images = torch.rand(DOMAINS * batch, 3, side, side, device=device)
    optimizer = adamw([backbone.to(device).parameters()], [1e-5], weight_decay=0)

    def bare(count: int) -> float:
        backbone.requires_grad_()
        started = time.perf_counter()
        for _ in range(count):
            (loss := backbone(images).square().mean()).backward()
            take_step(optimizer)
        loss.item()
        return time.perf_counter() - started

    bare(2)
    before, started = bare(steps // 2), time.perf_counter()
    params = ImageParams(finetune_steps=steps, finetune_batch_size=batch)
    finetune(backbone, paths, labels, params, 0, device)
    whole, floor = time.perf_counter() - started, before + bare(steps // 2)
    count = steps * len(images)
    return {"images_per_second": count / whole, "bare": count / floor, "share": floor / whole}


def trials(bench: Bench) -> Iterator[Trial]:
    for case in CASES:
        yield Trial({"backbone": case[0], "side": case[1]}, partial(_case, bench, *case))
