"""F1 against the true blanket, on two linear networks and on made-up nonlinear tables."""

from collections.abc import Iterator
from functools import partial

from benchmarks.blanket.graphs import MADE_UP, NETWORKS, ROWS, Case, made_up_case, network_cases
from benchmarks.blanket.selectors import SELECTORS, measure
from benchmarks.harness import Bench, Trial


def _cases(bench: Bench, seed: int) -> Iterator[tuple[str, str, Case]]:
    rows, folder = bench.size(ROWS, toy=300), bench.file("networks")
    for kind in MADE_UP:
        yield kind, kind, made_up_case(kind, seed, rows)
    for family in ("median-split", "continuous"):
        for name in NETWORKS:
            cases = network_cases(folder, name, seed, family == "median-split", rows)
            for number, case in enumerate(cases):
                yield family, f"{name}-{number}", case


def trials(bench: Bench) -> Iterator[Trial]:
    """Unless seeds are asked for, the default search alone gets more than one."""
    for seed in bench.seeds(3):
        every = seed == bench.first_seed or bench.seed_count is not None
        for family, name, case in _cases(bench, seed):
            for selector in SELECTORS if every else ["cmbrl"]:
                key = {"family": family, "case": name, "selector": selector, "seed": seed}
                yield Trial(key, partial(measure, selector, case, seed, bench.values))
