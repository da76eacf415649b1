"""Plant a shortcut of some form in a table whose rows are dealt at random into four domains.

t is the standardised label or, for numbers, the normal score of its rank. Most forms carry
s = a t + noise, whose strength a differs between the training domains and reverses in the last.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special, stats

from benchmarks.own_data.splits import Split
from cmbrl.inputs.dataset import Array

Generator = np.random.Generator
STRENGTHS = np.array([1.6, 1.1, 0.6, -1.0])
UNSEEN = 3


def synthetic(rng: Generator, rows: int, classes: int | None) -> tuple[pd.DataFrame, Array]:
    """Draw twelve columns, of which six cause the label, partly through a product and a wave."""
    x = rng.normal(size=(rows, 12))
    signal = x[:, :4] @ [1, -0.8, 0.6, 0.4] + 0.7 * x[:, 0] * x[:, 4] + np.sin(1.5 * x[:, 5])
    y = signal / signal.std() + 0.7 * rng.normal(size=rows)
    table = pd.DataFrame(x).add_prefix("x")
    return table, y if classes is None else pd.qcut(y, classes, labels=False)


def _column(x: pd.DataFrame, signal: Array, rng: Generator) -> pd.DataFrame:
    return x.assign(planted=rng.normal(signal))


def _category(x: pd.DataFrame, signal: Array, rng: Generator) -> pd.DataFrame:
    levels = pd.qcut(rng.normal(signal), 6, labels=False)
    return x.assign(planted=rng.permutation(list("abcdef"))[levels])


def _missingness(x: pd.DataFrame, signal: Array, rng: Generator) -> pd.DataFrame:
    return x.assign(planted=np.where(rng.normal(signal) > 0, rng.normal(size=len(x)), np.nan))


def _many_weak(x: pd.DataFrame, signal: Array, rng: Generator) -> pd.DataFrame:
    return x.assign(**{f"planted{i}": rng.normal(signal / 3) for i in range(10)})


def _batch_effect(x: pd.DataFrame, signal: Array, rng: Generator) -> pd.DataFrame:
    """Add one standard deviation of s to each of the first eight columns of numbers."""
    s, honest = rng.normal(signal), x.select_dtypes("number").iloc[:, :8]
    moved = honest + np.outer(s, rng.choice([-1, 1], honest.shape[1]) * honest.std())
    return x.assign(**moved, planted=rng.normal(s, 0.3))


def _interaction(x: pd.DataFrame, signal: Array, rng: Generator) -> pd.DataFrame:
    sign = rng.choice([-1, 1], len(x))
    return x.assign(planted_sign=sign, planted=sign * rng.normal(signal))


def _spread(x: pd.DataFrame, signal: Array, rng: Generator) -> pd.DataFrame:
    """Only the column's distance from zero follows the label."""
    return x.assign(planted=rng.choice([-1, 1], len(x)) * np.exp(rng.normal(signal) / 2))


def _difference(x: pd.DataFrame, signal: Array, rng: Generator) -> pd.DataFrame:
    """Two columns share much noise, which their difference cancels."""
    shared = rng.normal(0, 2, len(x))
    return x.assign(planted_before=shared, planted=shared + rng.normal(signal))


def _in_a_cause(x: pd.DataFrame, signal: Array, rng: Generator) -> pd.DataFrame:
    """A second measurement of an honest column is biased by s."""
    honest = x.select_dtypes("number").iloc[:, 0]
    return x.assign(planted=(honest - honest.mean()) / honest.std() + rng.normal(signal))


def _in_a_subgroup(x: pd.DataFrame, signal: Array, rng: Generator) -> pd.DataFrame:
    """The column follows the label only where an honest one is above its median."""
    honest = x.select_dtypes("number").iloc[:, 0]
    return x.assign(planted=rng.normal(signal * (honest > honest.median())))


def _copies(x: pd.DataFrame, signal: Array, rng: Generator) -> pd.DataFrame:
    """Four columns of different shapes all measure one draw of s."""
    s = rng.normal(rng.normal(signal), 0.2, (4, len(x)))
    shapes = s[0], np.exp(s[1]), np.round(s[2]), s[3] > 0.5
    return x.assign(**{f"planted{i}": values for i, values in enumerate(shapes)})


_OF_STRENGTH: dict[str, Callable[[pd.DataFrame, Array, Generator], pd.DataFrame]] = {
    "none": lambda x, signal, rng: x,
    "column": _column,
    "category": _category,
    "missingness": _missingness,
    "many weak": _many_weak,
    "batch effect": _batch_effect,
    "interaction": _interaction,
    "spread": _spread,
    "difference": _difference,
    "in a cause": _in_a_cause,
    "in a subgroup": _in_a_subgroup,
    "copies": _copies,
}
FORMS = (*_OF_STRENGTH, "offsetting", "marker")


def plant(
    form: str, x: pd.DataFrame, y: Array, classes: int | None, rng: Generator
) -> tuple[Split, Split]:
    """Return the table with the shortcut, and the same rows and domains without it."""
    t = special.ndtri(stats.rankdata(y) / (len(y) + 1)) if classes is None else stats.zscore(y)
    domain = rng.integers(len(STRENGTHS), size=len(y))
    if form == "marker":
        odds = np.outer(t, [0.9, 0, -0.9]) + rng.gumbel(size=(len(y), 3))
        domain = np.where(domain == UNSEEN, UNSEEN, odds.argmax(1))
        table = x.assign(planted=rng.normal(np.array([2, 0, -2, 2.5])[domain], 0.6))
    elif form == "offsetting":
        first, second = (STRENGTHS[order][domain] * t for order in ([0, 1, 2, 3], [2, 1, 0, 3]))
        table = x.assign(planted0=rng.normal(first), planted1=rng.normal(second))
    else:
        table = _OF_STRENGTH[form](x, STRENGTHS[domain] * t, rng)
    honest = Split(x, y, domain, domain != UNSEEN, classes)
    return replace(honest, x=table), honest


def one_for_each_domain(rng: Generator, rows: int, classes: int | None) -> tuple[Split, Split]:
    """Draw Example 3 of Aubin et al.'s linear unit tests, or its like for numbers.

    Five columns follow the label faintly. Five more follow it strongly, along a direction that
    each domain draws for itself, and are shuffled in the new domain.
    """
    domain = rng.integers(len(STRENGTHS), size=rows)
    t = rng.normal(size=rows) if classes is None else rng.choice([-1, 1], rows)
    honest = pd.DataFrame(rng.normal(0.1 * t[:, None], 0.1, (rows, 5))).add_prefix("x")
    spurious = rng.normal(t[:, None] * rng.normal(size=(len(STRENGTHS), 5))[domain], 0.1)
    spurious[domain == UNSEEN] = rng.permutation(spurious[domain == UNSEEN])
    split = Split(honest, t if classes is None else (t + 1) // 2, domain, domain != UNSEEN, classes)
    return replace(split, x=honest.join(pd.DataFrame(spurious).add_prefix("planted"))), split


def without_shortcut(
    rng: Generator, grouped: bool, most: int = 10_000
) -> tuple[Split, Array | None]:
    """Draw a table of 300 to `most` rows whose domains differ in harmless ways, and its groups.

    The causes' means and spreads may differ between domains, and so may the label's base rate and
    its noise. One column may be an effect of the label, alike in all domains.
    """
    rows = round(np.exp(rng.uniform(np.log(300), np.log(most))))
    columns, domains, visits = int(rng.integers(5, 25)), rng.integers(2, 7), 1 + 4 * grouped
    site = rng.choice(domains, rows // visits, p=rng.dirichlet(np.full(domains, 5)))
    who = np.repeat(np.arange(len(site)), visits)

    def by_domain(spread: float, *shape: int) -> Array:
        return (rng.integers(2) * rng.normal(0, spread, (domains, *shape)))[site[who]]

    def noise(*shape: int) -> Array:
        return 0.9 * rng.normal(size=(len(site), *shape))[who] + rng.normal(
            0, 0.44, (len(who), *shape)
        )

    mixing = np.eye(columns) + rng.integers(2) * rng.normal(0, 0.2, (columns, columns))
    x = noise(columns) @ mixing * np.exp(by_domain(0.25, columns)) + by_domain(0.5, columns)
    signal = x[:, :4] @ rng.normal(size=4) + rng.integers(2) * (x[:, 0] * x[:, 1] + np.abs(x[:, 2]))
    y = signal / signal.std() + by_domain(0.4) + 0.7 * np.exp(by_domain(0.25)) * noise()
    classes = [None, 2, 2, 3][rng.integers(4)]
    if classes is not None:
        cuts = [rng.uniform(0.5, 0.9)] if classes == 2 else [1 / 3, 2 / 3]
        y = np.digitize(y, np.quantile(y, cuts))
    x[:, -1] += rng.integers(2) * stats.zscore(y)
    table, seen = pd.DataFrame(x).add_prefix("x"), np.ones(len(y), dtype=bool)
    return Split(table, y, site[who], seen, classes), who if grouped else None
