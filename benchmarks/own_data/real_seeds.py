"""The default on two splits of each real table, fitted again with two other seeds."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench, Trial
from benchmarks.own_data.real import measure
from benchmarks.own_data.splits import real_splits

SPLITS, MORE_SEEDS = 2, (1, 2)


def trials(bench: Bench) -> Iterator[Trial]:
    """The rows and the left-out domains are those of `real`, which has the first seed's fit."""
    for seed in bench.seeds(1):
        for more in MORE_SEEDS:
            taken = Counter[str]()
            for key, split in real_splits(bench.file("real"), seed):
                taken[key["table"]] += 1
                if taken[key["table"]] <= SPLITS:
                    own = seed + more
                    yield Trial(key | {"fit_seed": own}, partial(measure, split, bench, own))
