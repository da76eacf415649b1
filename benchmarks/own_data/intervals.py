"""How often the 95% intervals cover the truth, on simulated predictions. Nothing is trained."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np

from benchmarks.harness import Bench, Trial
from cmbrl.evaluation.intervals import Estimate
from cmbrl.evaluation.scores import Predictions
from cmbrl.inputs.dataset import Array
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

RUNS, POPULATION = 300, 400_000
TASKS = {
    "two classes": [0, -0.3],
    "a rare class": [0, -2.7],
    "three classes": [0, 0, -0.5],
    "numbers": [],
}
"""Each with the classes' intercepts."""
SIZES: dict[str, Callable[[np.random.Generator], Array]] = {
    "300 rows": lambda _: np.full(300, 1),
    "300 groups of 5": lambda _: np.full(300, 5),
    "60 groups of lognormal size": lambda rng: np.ceil(rng.lognormal(1, 1.5, 60)).astype(int),
    "a group of 400, and 100 of 2": lambda _: np.array([400] + [2] * 100),
    "300 rows of lognormal weight": lambda _: np.full(300, 1),
}
"""For each design, the groups' sizes."""


def _draw(rng: np.random.Generator, task: str, sizes: Array) -> tuple[Array, ...]:
    """Draw two models' outputs, the labels and the groups. A group shares most of all three."""
    intercepts, groups = np.array(TASKS[task]), len(sizes)
    group = np.repeat(np.arange(groups), sizes)
    width = max(len(intercepts), 1)

    def noise() -> Array:
        return 0.9 * rng.normal(size=(groups, width))[group] + rng.normal(
            0, 0.44, (len(group), width)
        )

    signal = noise()
    y = (signal + 0.7 * noise())[:, 0]
    if len(intercepts):
        signal += intercepts
        y = (signal + rng.gumbel(size=(groups, width))[group]).argmax(1)
    return 1.2 * signal + 0.4 * noise(), signal + 0.7 * noise(), y, group


def _estimates(
    output: Array, other: Array, y: Array, *, weight: Array | None = None
) -> dict[str, Estimate]:
    weight = np.ones(len(y)) if weight is None else weight
    both = (Predictions(part, y, np.arange(len(y)), 1.0, weight) for part in (output, other))
    own, theirs = ({k: e for k, e in rows.estimates.items() if e} for rows in both)
    paired = [name for name in ("auroc", "brier", "accuracy", "rmse") if name in own]
    return own | {f"difference in {name}": own[name] - theirs[name] for name in paired}


def coverage(
    task: str, design: str, seed: int, runs: int = RUNS, population: int = POPULATION
) -> Json:
    """Give each metric's coverage, among the runs in which it has an interval."""
    rng, covered = numpy_generator(seed, "intervals", task, design), []
    everyone = _draw(rng, task, np.full(population, 1))[:3]
    truth = {name: e.value for name, e in _estimates(*everyone).items()}
    for _ in range(runs):
        *drawn, group = _draw(rng, task, SIZES[design](rng))
        weight = rng.lognormal(0, 2, len(group)) if "weight" in design else None
        found = _estimates(*drawn, weight=weight)
        ends = {name: own for name, e in found.items() if (own := e.interval(group))}
        covered.append({name: low <= truth[name] <= high for name, (low, high) in ends.items()})
    given = {name: [run[name] for run in covered if name in run] for name in truth}
    return {name: float(np.mean(own)) for name, own in given.items() if own}


def trials(bench: Bench) -> Iterator[Trial]:
    runs, population = bench.size(RUNS, toy=3), bench.size(POPULATION, toy=2_000)
    for seed, task, design in product(bench.seeds(1), TASKS, SIZES):
        run = partial(coverage, task, design, seed, runs, population)
        yield Trial({"task": task, "design": design, "seed": seed}, run)
