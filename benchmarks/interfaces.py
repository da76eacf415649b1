"""The seconds of each public call and command, on a small table and on a large one."""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import pandas as pd

import cmbrl
from benchmarks.harness import Bench, Trial
from benchmarks.speed import measure_python
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import numpy_generator

SIZES, TOY_SIZES = (100, 100_000), (100,)
ROLES = "--target=ill --domain=site"


def patients(rows: int, seed: int) -> pd.DataFrame:
    """Draw 16 numbers with empty cells, 3 categories and a date, a label, a site and a sex."""
    rng = numpy_generator(seed, "patients")
    table = pd.DataFrame(rng.normal(size=(rows, 19)).round(3)).add_prefix("c")
    odds = table["c0"] * table["c1"] + table.iloc[:, 2:19:4].sum(axis=1) / 2
    table = table.mask(rng.random(table.shape) < 0.03)
    for name, levels in (("c16", 3), ("c17", 10), ("c18", 40)):
        table[name] = pd.qcut(table[name], levels, False).map("k{:.0f}".format, "ignore")
    days = pd.to_timedelta(rng.integers(1_000, size=rows), "D")
    ill = odds + rng.logistic(size=rows) > 0
    return table.assign(
        admitted=(pd.Timestamp("2020-01-01") + days).strftime("%Y-%m-%d"),
        ill=np.where(ill, "yes", "no"),
        site=rng.choice(list("abcd"), rows),
        sex=np.where(ill ^ (rng.random(rows) < 0.3), "f", "m"),
        risk=(1 / (1 + np.exp(-odds))).round(4),
    )


class _Case:
    """Training rows, as many new ones, and what is made of them before a call is timed."""

    def __init__(self, bench: Bench, rows: int, seed: int) -> None:
        self.params, self.folder = dict(bench.values), Path(mkdtemp(dir=bench.scratch))
        self.old, self.new = patients(rows, seed), patients(rows, seed + 1)
        self.x, self.X = (own.iloc[:, :20] for own in (self.old, self.new))
        self.old.drop(columns=["sex", "risk"]).to_csv(self.folder / "old.csv", index=False)
        self.new.to_csv(self.folder / "new.csv", index=False)

    def fitted(self, kind: Any, label: str = "ill") -> Any:
        return kind(params=self.params, random_state=0).fit(self.x, self.old[label], self.old.site)

    @cached_property
    def model(self) -> cmbrl.CMBRLClassifier:
        model = self.fitted(cmbrl.CMBRLClassifier)
        model.save(self.folder / "model")
        return model

    @cached_property
    def latents(self) -> pd.DataFrame:
        return self.model.encode(self.X)


CALLS: dict[str, Callable[[_Case], object]] = {
    "CMBRLClassifier.fit": lambda c: c.fitted(cmbrl.CMBRLClassifier),
    "CMBRLRegressor.fit": lambda c: c.fitted(cmbrl.CMBRLRegressor, "risk"),
    "predict": lambda c: c.model.predict(c.X),
    "predict_proba": lambda c: c.model.predict_proba(c.X),
    "predict_set": lambda c: c.model.predict_set(c.X),
    "explain": lambda c: c.model.explain(c.X),
    "transform": lambda c: c.model.transform(c.X),
    "encode": lambda c: c.model.encode(c.X),
    "decode": lambda c: c.model.decode(c.latents),
    "evaluate": lambda c: c.model.evaluate(c.X, c.new.ill),
    "audit": lambda c: c.model.audit(c.X),
    "adapt(X)": lambda c: c.model.adapt(c.X),
    "adapt(X, y)": lambda c: c.model.adapt(c.X, c.new.ill),
    "save": lambda c: c.model.save(c.folder / "again"),
    "load": lambda c: cmbrl.load(c.folder / "model"),
    "check_invariance": lambda c: cmbrl.check_invariance(c.new.risk, c.new.ill, c.new.site),
    "examine": lambda c: cmbrl.examine(c.new.risk, c.X, c.new.ill, c.new[["sex"]], c.new.site),
    "balancing_weights": lambda c: cmbrl.balancing_weights(c.X, c.new.ill, c.new.sex),
    "MarkovBlanketSelector.fit": lambda c: cmbrl.MarkovBlanketSelector().fit(c.x, c.old.ill),
}
COMMANDS = {
    "init": f"project old.csv {ROLES}",
    "run": f"old.csv {ROLES} --test-domain=d --out=run",
    "sweep": f"old.csv {ROLES} --test-domain=d --methods=cmbrl --seeds=1 --out=sweep",
    "predict": "model new.csv --out=predictions.csv",
    "evaluate": "model new.csv --target=ill --out=evaluation",
    "audit": "model new.csv --out=audit",
    "adapt": "model new.csv --out=adapted",
    "examine": f"new.csv {ROLES} --prediction=risk --attribute=sex --out=examined",
}


def _call(name: str, case: Callable[[], _Case], small: Callable[[], _Case]) -> Json:
    """A first call on the small table pays for the imports."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        CALLS[name](small())
        own = case()
        assert len(own.latents)
        started = time.perf_counter()
        CALLS[name](own)
    return {"seconds": time.perf_counter() - started}


def _command(name: str, case: Callable[[], _Case]) -> Json:
    own = case()
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert own.model
    trains = name in ("run", "sweep")
    options = [f"--set={key}={value}" for key, value in own.params.items() if trains]
    found = measure_python(own.folder, "-m", "cmbrl", name, *COMMANDS[name].split(), *options)
    return {"seconds": found["seconds"]}


def trials(bench: Bench) -> Iterator[Trial]:
    for seed in bench.seeds(1):
        cases = {
            rows: cache(partial(_Case, bench, rows, seed))
            for rows in (TOY_SIZES if bench.toy else SIZES)
        }
        for rows, case in cases.items():
            key = {"rows": rows, "seed": seed}
            for name in CALLS:
                yield Trial({"work": name} | key, partial(_call, name, case, cases[SIZES[0]]))
            for name in COMMANDS:
                yield Trial({"work": f"cmbrl {name}"} | key, partial(_command, name, case))
