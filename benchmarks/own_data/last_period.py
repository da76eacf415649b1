"""The last period of the real tables whose domains are periods, with and without time order."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.harness import Bench, Trial
from benchmarks.own_data.real import measure
from benchmarks.own_data.splits import Split, read_real

TABLES = (
    *("abortion_opinion", "air_sensor", "bank_marketing", "computer_prices"),
    *("gas_drift", "room_occupancy", "storm_status"),
)


def trials(bench: Bench) -> Iterator[Trial]:
    for seed in bench.seeds(1):
        for path in sorted(bench.file("real").glob("*.csv.gz")):
            if (name := path.name.partition(".")[0]) not in TABLES and not bench.toy:
                continue
            x, y, domain, classes = read_real(path, seed)
            names, period = np.unique(domain, return_inverse=True)  # These names sort by time.
            last = names[-1]
            split = Split(x, y, period, domain != last, classes)
            for ordered in (False, True):
                own = replace(bench, values={**bench.values, "data.time_ordered": ordered})
                key = {"table": name, "test_domain": last, "seed": seed, "time_ordered": ordered}
                yield Trial(key, partial(measure, split, own, seed))
