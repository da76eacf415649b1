"""Table 1: Colored MNIST on all of MNIST."""

from collections.abc import Iterator
from functools import partial
from typing import get_args

from benchmarks.harness import Bench, Trial
from benchmarks.lab import Lab
from cmbrl.params.schema import Method
from cmbrl.storage import Json

METHODS = tuple(name for name in get_args(Method) if name not in ("boosting", "linear"))
"""Those that train the network, which the paper's tables compare."""
IN_THE_PAPER = ("cmbrl", "icarl", "cmbrl-paper", "erm", "minmax", "irm")


def full_cmnist(bench: Bench) -> Json:
    return {"data.source": "cmnist", "data.setting": "full", "data.folder": bench.copy_of("mnist")}


def trials(bench: Bench) -> Iterator[Trial]:
    lab, others = Lab(), [name for name in METHODS if name not in IN_THE_PAPER]
    for methods, seeds in ((IN_THE_PAPER, 5), (others, 1)):
        for seed in bench.seeds(seeds):
            for method in methods:
                params = bench.params(seed, {**full_cmnist(bench), "method": method})
                yield Trial({"method": method, "seed": seed}, partial(lab.scores, params))
