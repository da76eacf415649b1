"""Table 3: PACS, and VLCS if there is a copy, with each domain left out, on frozen features."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

from benchmarks.harness import Bench, Trial
from benchmarks.lab import Lab
from benchmarks.paper.table1 import METHODS
from cmbrl.datasets.photographs import PACS_DOMAINS, VLCS_DOMAINS
from cmbrl.storage import Json

DINOV2, RESNET = "facebook/dinov2-small", "timm/resnet50.a1_in1k"
MAIN = ("cmbrl", "erm")
ALL = tuple(name for name in METHODS if name != "cmbrl-paper")


def left_out(bench: Bench, images: Json, seed: int, methods: Sequence[str]) -> Iterator[Trial]:
    lab, sets = Lab(), {"pacs": PACS_DOMAINS, "vlcs": tuple(VLCS_DOMAINS.values())}
    for name, domains in sets.items():
        folder = bench.copy_of(name.upper())
        if name == "vlcs" and folder is None:
            continue
        for domain, method in product(domains, methods):
            data = {"source": name, "folder": folder, "test_domain": domain}
            params = bench.params(seed, {"data": data, "images": images, "method": method})
            key = {"data": name, "backbone": images["backbone"], "method": method}
            yield Trial({**key, "test_domain": domain, "seed": seed}, partial(lab.scores, params))


def trials(bench: Bench) -> Iterator[Trial]:
    """Unless seeds are asked for, the other baselines get one."""
    for backbone, seeds in ((DINOV2, 3), (RESNET, 1)):
        for seed in bench.seeds(seeds):
            every = seed == bench.first_seed or bench.seed_count is not None
            yield from left_out(bench, {"backbone": backbone}, seed, ALL if every else MAIN)
