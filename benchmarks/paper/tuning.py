"""The budget of tuning: four settings on the first seed, of which the chosen ones get more seeds.

One choice is by the training domains' validation rows. The other is an oracle's, by the unseen
domain.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import get_args

import pandas as pd

from benchmarks.harness import Bench, Trial
from cmbrl.errors import TrainingError
from cmbrl.params.schema import ObjectiveName
from cmbrl.storage.records import Json

Settings = Sequence[Json]
DOMAINBED: Json = {"predictor.refit": False}
"""DomainBed's protocol: the model that is scored has not learnt from the validation rows."""


def _each(key: str, *values: float) -> list[Json]:
    return [{}, *({f"predictor.{key}": value} for value in values)]


def _games(threshold: float) -> list[Json]:
    authors = {"predictor.learning_rate": 0.00025, "predictor.batch_size": 256}
    authors |= {"predictor.warm_up": 100}
    return [{}, {"predictor.weight": 0.75}, authors, authors | {"predictor.weight": threshold}]


def _paper_settings(alphas: Sequence[float], lambdas: Sequence[tuple[float, float]]) -> list[Json]:
    keys = "blanket.threshold", "inference.blanket_penalty", "inference.spurious_penalty"
    return [dict(zip(keys, (a, *pair), strict=True)) for a, pair in product(alphas, lambdas)]


_RATES = _each("learning_rate", 0.0003, 0.001, 0.01)
_WEIGHTS = _each("weight", 0.1, 10, 100)
SETTINGS: dict[str, Settings] = {
    "cmbrl": [{}],
    "cmbrl-paper": _paper_settings((0.003, 0.0003), ((0.5, 0.5), (0.05, 5))),
    "icarl": [{}, *({"blanket.level": level} for level in (0.001, 0.01, 0.2))],
    "erm": _RATES,
    "irm": _each("weight", 0.1, 1, 10_000),
    "vrex": _each("weight", 1, 100, 10_000),
    "minmax": _RATES,
    "groupdro": _each("weight", 0.001, 0.1, 1),
    "coral": _WEIGHTS,
    "mmd": _WEIGHTS,
    "dann": _each("weight", 0.01, 0.1, 10),
    "cdann": _each("weight", 0.01, 0.1, 10),
    "mixup": _each("weight", 0.1, 1, 10),
    "mldg": _each("weight", 0.1, 3, 10),
    "rsc": _each("weight", 0.1, 0.2, 0.5),
    "sagnet": _each("weight", 0.01, 1, 10),
    "f-irm": _games(0.65),
    "v-irm": _games(0.65),
    "causalrep": _each("weight", 0.1, 10, 100),
    "ctrans": _RATES,
    "mtl": _each("weight", 0, 0.5, 0.9),
    "arm": _RATES,
}
"""The first of each is the method as it comes. `cmbrl` is not tuned."""


def bounded(method: str, steps: int) -> Json:
    """Name a method. One that is only an objective of the network gets at most that many steps."""
    is_objective = method in get_args(ObjectiveName)
    return {"method": method} | ({"predictor.max_steps": steps} if is_objective else {})


def spelt(values: Json) -> str:
    return (
        " ".join(f"{key.partition('.')[2]}={value}" for key, value in values.items()) or "default"
    )


def tuned(
    bench: Bench,
    key: Json,
    settings: Settings,
    seed: int,
    run: Callable[[int, Json], Json],
    score: str = "accuracy",
) -> Iterator[Trial]:
    """Yield all the settings on the first seed, and on a later one those that were chosen."""
    is_search = seed == bench.first_seed and len(settings) > 1
    if seed != bench.first_seed and len(settings) > 1:
        first = {name: str(value) for name, value in (key | {"seed": bench.first_seed}).items()}
        tried = pd.DataFrame(row for row in bench.recorded() if first.items() <= row.items())
        chosen = choices(tried, score).values() if len(tried) == len(settings) else []
        settings = [values for values in settings if spelt(values) in chosen]
    for values in settings:
        measure = partial(run, seed, values)
        yield Trial(
            key | {"tuning": spelt(values), "seed": seed},
            partial(_or_diverged, measure) if is_search else measure,
        )


def _or_diverged(measure: Callable[[], Json]) -> Json:
    """A setting whose training diverges has been tried. It has no scores, so it is not chosen."""
    try:
        return measure()
    except TrainingError:
        return {"diverged": True}


def choices(tried: pd.DataFrame, score: str) -> Mapping[str, str]:
    """Name the setting that each way of selecting takes. A tie goes to the earlier one."""
    columns = {"training": f"validation_{score}", "oracle": score}
    return {
        by: str(tried["tuning"].iloc[pd.to_numeric(tried[column]).argmax()])
        for by, column in columns.items()
    }


def selected(rows: pd.DataFrame, by: str, case: Sequence[str], score: str) -> pd.DataFrame:
    """Keep the rows of the setting that is chosen `by` training or oracle, for each case."""
    kept = [
        part[part["tuning"] == choices(part[part["seed"] == part["seed"].min()], score)[by]]
        for _, part in rows.groupby(list(case), sort=False)
    ]
    return pd.concat([rows.head(0), *kept])
