"""F1 and time against rows and columns, on the table with additive nonlinear effects."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from benchmarks.blanket.graphs import ROWS, made_up_case
from benchmarks.blanket.selectors import PEERS, measure
from benchmarks.harness import Bench, Trial
from cmbrl.storage.records import Json

COLUMNS = 20
SHAPES = (
    *((rows, COLUMNS) for rows in (500, ROWS, 50_000, 500_000)),
    *((ROWS, columns) for columns in (10, 100, 1_000)),
)
LARGEST = {"hidimstat": (50_000, 100), "pyimpetus": (ROWS, COLUMNS), "pc": (500_000, 100)}
"""The most rows and columns that a slow peer is given."""


def _run(bench: Bench, selector: str, rows: int, columns: int, seed: int) -> Json:
    return measure(selector, made_up_case("additive", seed, rows, columns), seed, bench.values)


def trials(bench: Bench) -> Iterator[Trial]:
    for selector, (rows, columns) in product(("cmbrl", *PEERS), SHAPES):
        most_rows, most_columns = LARGEST.get(selector, (rows, columns))
        if rows > most_rows or columns > most_columns:
            continue
        for seed in bench.seeds(1 if selector in PEERS else 5):
            key = {"selector": selector, "rows": rows, "columns": columns, "seed": seed}
            yield Trial(key, partial(_run, bench, selector, rows, columns, seed))
