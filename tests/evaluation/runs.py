"""Runs whose faults are known, made from a command line as `cmbrl run` makes them."""

import shlex
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from cmbrl.flows.cli import build_parser
from cmbrl.flows.options import params_from
from cmbrl.steps.job import Job
from tests.support import QUICK_OPTIONS

AWKWARD = "-it's `a`, $b"
"""A column's name that a shell, argparse and a page could each misread."""
USUAL = "--target y --domain site --test-domain d"
FAST = [*QUICK_OPTIONS, "--device=cpu", "--set=predictor.folds=2"]
LEARNER = ("--learner", "linear")
_FOLDER = TemporaryDirectory()


def table(rows=2_000, seed=100, level=0.0, signal=2.0):
    """Four sites, and a label that follows `a` and `b`."""
    rng = np.random.default_rng(seed)
    found = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"])
    risk = signal * (found["a"] + found["b"] / 2) + level + rng.logistic(size=rows)
    return found.assign(site=np.resize([*"abcd"], rows), y=(risk > 0).astype(int))


def noise(rows):
    return np.random.default_rng(101).normal(size=len(rows))


def by_site(rows, *values):
    return rows["site"].map(dict(zip("abcd", values, strict=True)))


def with_shortcut(*strengths, signal=0.5):
    rows = table(signal=signal)
    return rows.assign(**{AWKWARD: by_site(rows, *strengths) * (2 * rows["y"] - 1) + noise(rows)})


def with_copy():
    rows = table()
    return rows.assign(**{AWKWARD: np.where(rows["y"], "sick", "well")})


def named(rows):
    """Its classes do not say which is the positive one."""
    return rows.assign(y=np.where(rows["y"], "died", "survived"))


def one_bad_domain():
    """The slope is wrong in 'd' alone, and the sites' levels make the pooled R² high."""
    rows = table()
    rows["b"] += by_site(rows, 0, 0, -6, 6)
    return rows.assign(y=by_site(rows, 1, 1, 1, -1) * 2 * rows["a"] + rows["b"] + noise(rows) / 2)


def missed_goal():
    """In 'd' every case is milder, and the rest are as before."""
    rows = table(4_000)
    return rows.assign(a=rows["a"] - 0.35 * (rows["site"] == "d") * rows["y"])


def without_cases():
    rows = table().query("site != 'c' and not (site == 'a' and y == 1)")
    return rows.assign(scanner=(rows["site"] == "a") + noise(rows) / 10)


def unsteady_category():
    rows = with_shortcut(2, 1, 0, 1, signal=2)
    return rows.assign(**{AWKWARD: np.where(rows[AWKWARD] > 0, "high", "low")})


def unsteady_text():
    rows = with_shortcut(1.5, 1.5, 1.5, -1.5)
    words = np.random.default_rng(102).choice(["it", "was", "a", "day", "the"], (len(rows), 4))
    mood = np.where(rows.pop(AWKWARD) > 0, "great", "awful")
    return rows.assign(notes=[" ".join([m, *own]) for m, own in zip(mood, words, strict=True)])


def telling_sites():
    """Nine in ten of the rows of 'a' are ill, and one in ten of those of 'b' and 'c'."""
    rows = table()
    is_usual = (rows["y"] == (rows["site"] == "a")) | (rows["site"] == "d")
    return rows[is_usual | (rows.index // 4 % 9 == 0)]


def with_subgroup():
    rows = table(3_000)
    return rows.assign(sex=np.where(rows["b"] > 0, "m", "f")).drop(columns="b")


def with_gap():
    rows = table()
    return rows.assign(a=rows["a"].mask(rows["site"] == "d"))


def with_visits():
    rows = table(400).assign(patient=[f"P{number}" for number in range(400)])
    rows = pd.concat([rows] * 3)
    return rows.assign(a=rows["a"] + noise(rows) / 10)


def as_study():
    """Few people, with weights, and in 'd' a higher label."""
    rows = table(600)
    rows["y"] = 3 * rows["a"] + noise(rows) + (rows["site"] == "d")
    return rows.assign(**{"patient id": np.arange(600) % 300, "w": 1 + np.arange(600) % 3})


def as_arrays():
    rows = with_copy().query("site == 'a'")
    return {"x": rows[["a", "y"]].to_numpy(), "y": rows["y"].to_numpy()}


def periods(returning):
    """The first so many people of the last period were in the first, and 30 rows are copies."""
    rows = table().assign(person=np.arange(2_000))
    rows.loc[rows.index[3::4][:returning], "person"] = rows.index[::4][:returning]
    return pd.concat([rows, rows[:120:4].assign(site="d", person=np.arange(30) + 5_000)])


CASES = {
    "reversed": (lambda: with_shortcut(1.5, 1.5, 1.5, -1.5), USUAL),
    "reversed latent": (
        lambda: with_shortcut(1.5, 1.5, 1.5, -1.5),
        f"{USUAL} --set latent.encoder=x",
    ),
    "reversed text": (unsteady_text, f"{USUAL} --text notes --set data.text_backbone=none"),
    "one source of text": (
        lambda: unsteady_text().query("site != 'd'"),
        "--target y --drop site --text notes --set data.text_backbone=none",
    ),
    "telling sites": (telling_sites, USUAL),
    "copy": (with_copy, USUAL),
    "only a copy": (lambda: with_copy().drop(columns=["a", "b"]), USUAL),
    "one bad domain": (one_bad_domain, f"{USUAL} --test-domain c"),
    "missed goal": (missed_goal, f"{USUAL} --sensitivity 0.9"),
    "without cases": (without_cases, USUAL),
    "kept suspect": (unsteady_category, f"{USUAL} {shlex.quote(f'--keep={AWKWARD}')}"),
    "rare, a guess": (lambda: named(table(level=-3, signal=0.8)), f"{USUAL} --no-references"),
    "rare negatives": (lambda: table(level=3, signal=0.8), f"{USUAL} --method linear"),
    "subgroup": (with_subgroup, f"{USUAL} --by sex --drop sex --set predictor.correction=false"),
    "subgroup as nuisance": (with_subgroup, f"{USUAL} --by sex --nuisance sex"),
    "gap": (with_gap, f"{USUAL} --keep a"),
    "visits": (with_visits, "--target y"),
    "wrong group": (lambda: with_visits().assign(row=range(1_200)), "--target y --group row"),
    "a curve": (lambda: table(600).eval("y = a * a + b"), "--target y --drop site"),
    "study": (as_study, f"{USUAL} --group 'patient id' --weight w"),
    "array": (as_arrays, ""),
    "nothing unseen": (lambda: table(400), "--target y --domain site"),
}
"""Each with its table, and its options."""


@cache
def source(name):
    if isinstance(rows := CASES[name][0](), dict):
        np.savez(path := Path(_FOLDER.name, f"{name}.npz"), **rows)
    else:
        rows.to_csv(path := Path(_FOLDER.name, f"{name}.csv"), index=False)
    return path


def run(data, options, with_baseline=True, learner=LEARNER):
    args = build_parser().parse_args(["run", str(data), "--out=unused", *FAST, *learner, *options])
    return Job(params_from(args), with_baseline=with_baseline).run_all()


@cache
def case(name):
    return run(source(name), shlex.split(CASES[name][1]))
