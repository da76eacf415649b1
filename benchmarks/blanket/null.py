"""A label that is independent of every column: how often is anything selected?"""

from collections.abc import Iterator
from functools import partial
from itertools import product

from benchmarks.blanket.graphs import made_up_case
from benchmarks.blanket.selectors import PEERS, measure
from benchmarks.harness import Bench, Trial


def trials(bench: Bench) -> Iterator[Trial]:
    rows = bench.size(2_000, toy=300)
    for selector in ("cmbrl", *PEERS):
        seeds = bench.seeds(3 if selector in PEERS else 50)
        for seed, kind in product(seeds, ("null", "null-continuous")):
            run = partial(measure, selector, made_up_case(kind, seed, rows), seed, bench.values)
            yield Trial({"selector": selector, "case": kind, "seed": seed}, run)
