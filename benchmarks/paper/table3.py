"""Table 3: PACS, and VLCS if there is a copy, with each domain left out, on frozen features."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product

from benchmarks.harness import Bench, Trial
from benchmarks.paper.tuning import DOMAINBED, SETTINGS, Settings, bounded, tuned
from cmbrl.datasets.photographs import PACS_DOMAINS, VLCS_DOMAINS
from cmbrl.storage.records import Json

DINOV2 = "facebook/dinov2-small"
STEPS = 500


def left_out(
    bench: Bench, backbone: str, images: Json, seed: int, methods: Mapping[str, Settings]
) -> Iterator[Trial]:
    """Each unseen domain has a choice of settings of its own, as in DomainBed."""
    sets = {"pacs": PACS_DOMAINS, "vlcs": tuple(VLCS_DOMAINS.values())}

    def run(fixed: Json, seed: int, values: Json) -> Json:
        return bench.scores(bench.params(seed, DOMAINBED | fixed | values))

    for name, domains in sets.items():
        folder = bench.copy_of(name.upper())
        if name == "vlcs" and folder is None:
            continue
        for domain, (method, settings) in product(domains, methods.items()):
            data = {"source": name, "folder": folder, "test_domain": domain}
            key = {"data": name, "backbone": backbone, "method": method, "test_domain": domain}
            fixed = {"data": data, "images": images} | bounded(method, STEPS)
            yield from tuned(bench, key, settings, seed, partial(run, fixed))


def trials(bench: Bench) -> Iterator[Trial]:
    for seed in bench.seeds(3):
        yield from left_out(bench, DINOV2, {"backbone": DINOV2}, seed, SETTINGS)
