"""Table 3 under the paper's protocol: ResNet-50, fine-tuned for each split. This needs a GPU."""

from collections.abc import Iterator

from benchmarks.harness import Bench, Trial
from benchmarks.paper.table3 import ALL, RESNET, left_out


def trials(bench: Bench) -> Iterator[Trial]:
    for seed in bench.seeds(3):
        yield from left_out(bench, {"backbone": RESNET, "finetune_steps": 5_000}, seed, ALL)
