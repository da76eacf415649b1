"""A planted column that reverses, vanishes or is mere noise, against a model that never saw it."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import product

from benchmarks.harness import Bench, Trial
from cmbrl import CMBRLClassifier, CMBRLRegressor
from cmbrl.datasets.planted import SHORTCUT, planted_table
from cmbrl.storage import Json

COLUMN = ("reversed", "absent", "noise")
METHODS = ("cmbrl", "erm", "oracle")


def trials(bench: Bench) -> Iterator[Trial]:
    @cache
    def fitted(
        seed: int, task: str, nonlinear: bool, column: str, method: str
    ) -> CMBRLClassifier | CMBRLRegressor:
        table = planted_table(seed, task=task, nonlinear=nonlinear, unseen=column)
        x = table.x.drop(columns=SHORTCUT) if method == "oracle" else table.x
        kind = CMBRLRegressor if task == "regression" else CMBRLClassifier
        model = kind(method.replace("oracle", "erm"), params=bench.values, random_state=seed)
        return model.fit(x[table.seen], table.y[table.seen], table.domain[table.seen])

    def score(seed: int, task: str, nonlinear: bool, column: str, method: str) -> Json:
        # Only `noise` changes the training rows, and the oracle does not see even that.
        trained_on = "noise" if column == "noise" and method != "oracle" else "reversed"
        model = fitted(seed, task, nonlinear, trained_on, method)
        table = planted_table(seed, task=task, nonlinear=nonlinear, unseen=column)
        found = model.score(table.x[~table.seen], table.y[~table.seen])
        return {"score": float(found), "invariance": model.invariance_["status"]}

    tasks = ("classification", "regression")
    for case in product(bench.seeds(3), tasks, (False, True), COLUMN, METHODS):
        key = dict(zip(("seed", "task", "nonlinear", "column", "method"), case, strict=True))
        yield Trial(key, partial(score, *case))
