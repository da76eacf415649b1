"""Table 3 under the paper's protocol: ResNet-50, fine-tuned for each split. This needs a GPU."""

from collections.abc import Iterator

from benchmarks.harness import Bench, Trial
from benchmarks.paper.table3 import left_out
from benchmarks.paper.tuning import SETTINGS, Settings

RESNET = "timm/resnet50.a1_in1k"
UNTUNED: dict[str, Settings] = {"cmbrl": [{}], "erm": [{}]}


def trials(bench: Bench) -> Iterator[Trial]:
    images = {"backbone": RESNET, "finetune_steps": 5_000}
    for seed in bench.seeds(3):
        yield from left_out(bench, RESNET, images, seed, SETTINGS)
        swad = images | {"finetune_swad": True}
        yield from left_out(bench, f"{RESNET}, with SWAD", swad, seed, UNTUNED)
