"""`cmbrl` on Colored MNIST, with one part of its chain changed at a time."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from benchmarks.harness import Bench, Trial
from benchmarks.paper.table1 import full_cmnist
from benchmarks.paper.tuning import DOMAINBED
from cmbrl.storage.records import Json

VARIANTS: dict[str, Json] = {
    "the whole chain": {},
    "latents not identified": {"latent.identify": False},
    "no blanket": {"blanket.test": "none"},
    "no removal of shortcuts": {"predictor.correction": False},
    "the network in place of the blend": {"predictor.learner": "network"},
}


def trials(bench: Bench) -> Iterator[Trial]:
    for seed, (name, change) in product(bench.seeds(2), VARIANTS.items()):
        params = bench.params(seed, full_cmnist(bench) | DOMAINBED | change)
        yield Trial({"variant": name, "seed": seed}, partial(bench.scores, params))
