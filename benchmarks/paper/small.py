"""PACS with a backbone that two cores can fine-tune, beside the same one frozen."""

from collections.abc import Iterator

from benchmarks.harness import Bench, Trial
from benchmarks.paper.table3 import left_out
from cmbrl.storage.records import Json

FROZEN: Json = {"backbone": "timm/resnet18.a1_in1k", "side": 96}
TUNED = FROZEN | {"finetune_steps": 300, "finetune_batch_size": 8}
VARIANTS = {"frozen": FROZEN, "fine-tuned": TUNED, "with SWAD": TUNED | {"finetune_swad": True}}


def trials(bench: Bench) -> Iterator[Trial]:
    for seed in bench.seeds(1):
        for name, images in VARIANTS.items():
            yield from left_out(bench, name, images, seed, {"erm": [{}]})
