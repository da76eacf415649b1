"""How often the 95% intervals cover the truth, on simulated predictions. Nothing is trained."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from benchmarks.harness import Bench, Trial
from cmbrl.evaluation.intervals import Estimate
from cmbrl.evaluation.scores import estimates
from cmbrl.inputs.dataset import Array
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

RUNS, GROUPS, VISITS, POPULATION = 300, 300, 5, 400_000
TASKS = {
    "two classes": [0, -0.3],
    "a rare class": [0, -2.7],
    "three classes": [0, 0, -0.5],
    "numbers": [],
}
"""Each with the classes' intercepts."""


def _draw(rng: np.random.Generator, task: str, groups: int, visits: int) -> tuple[Array, ...]:
    """Draw two models' outputs, the labels and the groups. A group shares most of all three."""
    intercepts, group = np.array(TASKS[task]), np.repeat(np.arange(groups), visits)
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


def _estimates(output: Array, other: Array, y: Array) -> dict[str, Estimate]:
    own, theirs = (
        {k: e for k, e in estimates(part, y, 1.0).items() if e} for part in (output, other)
    )
    paired = [name for name in ("auroc", "brier", "accuracy", "rmse") if name in own]
    return own | {f"difference in {name}": own[name] - theirs[name] for name in paired}


def coverage(
    task: str, grouped: bool, seed: int, runs: int = RUNS, population: int = POPULATION
) -> Json:
    rng, covered = numpy_generator(seed, "intervals", task, grouped), []
    truth = {name: e.value for name, e in _estimates(*_draw(rng, task, population, 1)[:3]).items()}
    for _ in range(runs):
        *drawn, group = _draw(rng, task, GROUPS, VISITS if grouped else 1)
        ends = {name: e.interval(group) or [np.nan] * 2 for name, e in _estimates(*drawn).items()}
        covered.append({name: low <= truth[name] <= high for name, (low, high) in ends.items()})
    return {name: float(np.mean([run.get(name, False) for run in covered])) for name in truth}


def trials(bench: Bench) -> Iterator[Trial]:
    runs, population = bench.size(RUNS, toy=3), bench.size(POPULATION, toy=2_000)
    for seed, task, grouped in product(bench.seeds(1), TASKS, (False, True)):
        run = partial(coverage, task, grouped, seed, runs, population)
        yield Trial({"task": task, "grouped": grouped, "seed": seed}, run)
