"""Evidence for the causes that a verdict names: copies of the label, and links that were lost."""

import numpy as np
import pandas as pd
import torch
from scipy import special

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.reader import Field
from cmbrl.model.trained import Model
from cmbrl.shortcuts.slopes import MIN_ROWS
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import as_array
from cmbrl.utils.privacy import MIN_PEOPLE, too_small
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import numpy_generator, torch_generator

ALPHA = 0.001
"""The level of the tests here, before Bonferroni's correction."""
MAX_VALUES = 2_000_000
"""A sample of rows holds about this many values."""
COPY = {"classes": 0.9, "numbers": 0.98}
"""The strength from which a column may be a copy. With two equal classes, one wrong value in 40
gives 0.9. An honest column often explains that much of a number, so it takes more there."""
BANDS = 0.5
"""The share of a number's variance that its bands must explain. Two equal bands explain 0.75."""
STRONG_LINK = 0.2
"""A weaker correlation with the label explains no failure."""
TELLING = 0.25
"""The share of the label's variance that two domains explain if 75% of each has its own class."""


def label_copies(model: Model, training: Rows) -> list[Json]:
    """List the columns that alone determine the label of the training rows, or are its bands.

    The rows are sorted by the column, and neighbours are compared, as in Chatterjee's correlation.
    That finds any coding: other words, other units, a cut-off, or which values are missing. Each
    person gives one row, or any column that tells people apart would seem to tell their labels.
    """
    order = numpy_generator(model.params.seed, "label copies").permutation(len(training))
    first = np.sort(np.unique(as_array(training.group)[order], return_index=True)[1])
    count = int(np.clip(MAX_VALUES // training.x.shape[1], 500, 20_000))
    rows = training.take(torch.from_numpy(order[first][:count]))
    x, y = as_array(rows.x), as_array(rows.y)
    if len(y) < 2 * MIN_ROWS or not np.ptp(y):
        return []
    ranks, by_label = pd.Series(y).rank().to_numpy(), y.argsort(kind="stable")

    def strength(field: Field) -> float:
        values = x[:, field.columns]
        by_column = np.lexsort(values.T)
        if rows.classes:
            return _sortedness(y[by_column])
        changes = (np.diff(values[by_column], axis=0) != 0).any(1)
        codes = np.append(0, changes.cumsum())[by_column.argsort()]
        explained = 1 - np.square(np.diff(ranks[by_column])).mean() / 2 / ranks.var()
        return max(explained, _sortedness(codes[by_label])) if explained >= BANDS else explained

    read = {field.name for field in model.needed_fields()}
    least = COPY["classes" if rows.classes else "numbers"]
    return [
        {"column": field.name, "read": field.name in read}
        for field in model.preprocessing.reader.fields
        if field.kind != "text" and strength(field) >= least
    ]


def _sortedness(codes: Array) -> float:
    """Give 1 if equal codes stand together, and about 0 if their order is random.

    Four codes need three changes between neighbours. A random order has about n times their Gini
    impurity. If that is hardly more, the order shows nothing, and the result is 0.
    """
    shares = np.unique(codes, return_counts=True)[1] / len(codes)
    needed, by_chance = len(shares) - 1, len(codes) * (1 - shares @ shares)
    if by_chance - needed < max(needed, 2 * MIN_PEOPLE):
        return 0.0
    return float(1 - (np.count_nonzero(np.diff(codes)) - needed) / (by_chance - needed))


def one_class_domains(rows: Rows, classes: list[str]) -> list[Json]:
    """List the domains that have one class, or too few people of the others to be compared.

    A domain is listed only if chance cannot explain that, by Fisher's exact test on people.
    `here` counts its rows of the other classes and all its rows, and `elsewhere` those of the rest.
    """
    from scipy.stats import hypergeom  # It is slow to import.

    table = pd.DataFrame({"u": rows.u.numpy(), "y": rows.y.numpy(), "person": rows.group.numpy()})
    counts = table.value_counts(["u", "y"]).unstack(fill_value=0).sort_index()
    people = table.drop_duplicates().value_counts(["u", "y"]).unstack(fill_value=0)
    everyone = people.sum()
    withheld = too_small(table.groupby("u").indices, rows.group.numpy())
    found = []
    for u, own in counts.iterrows():
        top, size = own.idxmax(), people.loc[u].sum()
        others = size - people.loc[u, top]
        if others >= MIN_ROWS or u in withheld:
            continue
        p_value = hypergeom.cdf(others, everyone.sum(), everyone.sum() - everyone[top], size)
        if p_value < ALPHA / len(counts):
            rest = counts.sum() - own
            here, elsewhere = ([int(n.sum() - n[top]), int(n.sum())] for n in (own, rest))
            names = {"domain": rows.domains[u], "class": classes[top]}
            found.append(names | {"here": here, "elsewhere": elsewhere})
    return found


def lost_links(model: Model, training: Rows, unseen: Rows) -> list[Json]:
    """List the latents that the model reads, and whose link with the label the unseen rows lack.

    A link is lost if its correlation is significantly under half of that in training, by Fisher's
    z. The largest change comes first. Of several classes, a latent takes the one that it follows.
    """
    people = len(unseen.group.unique())
    if not model.used or people < MIN_ROWS:
        return []
    count = int(np.clip(MAX_VALUES // len(model.used), 200, 2_000))
    generator = torch_generator(model.params.seed, "lost links")
    before, after = (_correlations(model, r.sample(count, generator)) for r in (training, unseen))
    closest = np.abs(np.nan_to_num(before)).argmax(0)
    before, after = (own[closest, np.arange(len(closest))] for own in (before, after))
    margin = -special.ndtri(ALPHA / len(before)) / (min(people, count) - 3) ** 0.5
    upper_end = np.tanh(np.arctanh((after * np.sign(before)).clip(-0.999, 0.999)) + margin)
    is_lost = (np.abs(before) >= STRONG_LINK) & (upper_end < np.abs(before) / 2)
    names = model.latent_names()
    return [
        {
            "name": names[model.used[i]],
            "column": column_of(model, [model.used[i]]),
            "class": int(closest[i]) if (training.classes or 0) > 2 else None,
            "training": float(before[i]),
            "unseen": float(after[i]),
        }
        for i in np.argsort(-np.abs(before - after))
        if is_lost[i]
    ]


def _correlations(model: Model, rows: Rows) -> Array:
    """Correlate the label, or each of three or more classes, with each latent that is read."""
    z = as_array(model.all_latents(rows.x, model.params.device)[:, model.used])
    y = as_array(rows.y)[:, None]
    if rows.classes:
        y = y == (np.arange(rows.classes) if rows.classes > 2 else 1)
    weight = np.ones(len(rows)) if rows.weight is None else as_array(rows.weight)

    def standardised(values: Array) -> Array:
        centred = values - np.average(values, 0, weight)
        spread = np.average(centred**2, 0, weight) ** 0.5
        return np.asarray(centred / np.where(spread > 1e-6, spread, np.nan))

    return np.asarray((standardised(y).T * weight) @ standardised(z) / weight.sum())


def column_of(model: Model, latents: list[int]) -> str | None:
    """Name the one column of the user's table that these latents come from, if there is one."""
    reader = model.preprocessing.reader
    sources, names = reader.sources, reader.given_names
    if not model.representation.keeps_columns or sources is None or names is None:
        return None
    found = {names[sources[latent]] for latent in latents}
    return found.pop() if len(found) == 1 else None


def telling_domains(rows: Rows, classes: list[str]) -> list[Json]:
    """If the domain explains much of the label, count the commonest class of the largest domains.

    Each entry has a `domain`, its commonest `class`, that class's `rows`, and all (`of`) its rows.
    """
    table = pd.DataFrame({"u": rows.u.numpy(), "y": rows.y.numpy()})
    counts = table.value_counts().unstack(fill_value=0)
    sizes, shares = counts.sum(axis=1), counts.sum() / len(rows)
    within = (sizes - (counts**2).sum(axis=1) / sizes).sum() / max(len(rows) - len(counts), 1)
    if within > (1 - TELLING) * (1 - shares @ shares):  # Goodman and Kruskal's tau, adjusted.
        return []
    withheld = too_small(table.groupby("u").indices, rows.group.numpy())
    listed = sizes.drop(withheld).sort_values(ascending=False, kind="stable").index[:4]
    return [
        {
            "domain": rows.domains[u],
            "class": classes[counts.loc[u].idxmax()],
            "rows": int(counts.loc[u].max()),
            "of": int(sizes[u]),
        }
        for u in listed
    ]
