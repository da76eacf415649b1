"""Measure what a verdict gives as a cause. None of it changes the model."""

import numpy as np
import pandas as pd
import torch
from scipy import special, stats

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.reader import Field
from cmbrl.model.trained import Model
from cmbrl.shortcuts.pools import MIN_ROWS
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import as_array
from cmbrl.utils.privacy import MIN_PEOPLE, too_small
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import numpy_generator, torch_generator

LEVEL = 0.001
"""Of the tests here, before Bonferroni's correction."""
MAX_VALUES, COPY_ROWS, LINK_ROWS = 2_000_000, (500, 20_000), (200, 2_000)
"""A sample holds about so many values, on a number of rows between these."""
COPY = {"classes": 0.9, "numbers": 0.98}
"""A copy of two equal classes with one wrong cell in 40 scores 0.9. An honest column often
explains that much of a number, so it takes more there."""
BANDS = 0.5
"""Bands of a number must explain this much of it. Two equal bands explain 0.75."""
STRONG_LINK = 0.2
"""A weaker correlation with the label explains no failure."""


def label_copies(model: Model, training: Rows) -> list[Json]:
    """List the columns that alone determine the label of the training rows, or are its bands.

    The rows are sorted by the column, and neighbours are compared, as in Chatterjee's correlation.
    That finds any coding: other words, other units, a cut-off, or which cells are empty. Each
    person gives one row, or any column that tells people apart would seem to tell their labels.
    """
    order = numpy_generator(model.params.seed, "label copies").permutation(len(training))
    first = np.sort(np.unique(as_array(training.group)[order], return_index=True)[1])
    count = int(np.clip(MAX_VALUES // training.x.shape[1], *COPY_ROWS))
    rows = training.take(torch.from_numpy(order[first][:count]))
    x, y, read = as_array(rows.x), as_array(rows.y), {f.name for f in model.needed_fields()}
    if len(y) < 2 * MIN_ROWS or not np.ptp(y):
        return []
    ranks, by_label = stats.rankdata(y), y.argsort(kind="stable")

    def strength(field: Field) -> float:
        values = x[:, field.columns]
        by_column = np.lexsort(values.T)
        if rows.classes:
            return _sortedness(y[by_column])
        changes = (np.diff(values[by_column], axis=0) != 0).any(1)
        codes = np.append(0, changes.cumsum())[by_column.argsort()]
        explained = 1 - np.square(np.diff(ranks[by_column])).mean() / 2 / ranks.var()
        return max(explained, _sortedness(codes[by_label]) * (explained >= BANDS))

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

    A domain is listed only if the others have so many that chance cannot explain it, by Fisher's
    exact test on people. `others` and `rows` count its rows, and `elsewhere` has the same two
    counts for all other domains.
    """
    table = pd.DataFrame({"u": rows.u.numpy(), "y": rows.y.numpy(), "person": rows.group.numpy()})
    counts, people = (
        own.groupby(["u", "y"]).size().unstack(fill_value=0).to_numpy()
        for own in (table, table.drop_duplicates())
    )
    found, withheld = [], too_small(table.groupby("u").indices, rows.group.numpy())
    for u, own, own_people in zip(np.unique(table["u"]), counts, people, strict=True):
        top, size, everyone = own.argmax(), own_people.sum(), people.sum()
        few, all_others = size - own_people[top], everyone - people[:, top].sum()
        if few >= MIN_ROWS or u in withheld:
            continue
        if stats.hypergeom.cdf(few, everyone, all_others, size) * len(counts) < LEVEL:
            rest = counts.sum(0) - own
            found.append(
                {
                    "domain": rows.domains[u],
                    "class": classes[np.unique(table["y"])[top]],
                    "others": int(own.sum() - own[top]),
                    "rows": int(own.sum()),
                    "elsewhere": [int(rest.sum() - rest[top]), int(rest.sum())],
                }
            )
    return found


def lost_links(model: Model, training: Rows, unseen: Rows) -> list[Json]:
    """List the latents that the model reads, and whose link with the label the unseen rows lack.

    Its correlation with the label is clearly under half of that in training, or has the other
    sign. The largest change comes first. Of several classes, each latent takes its closest.
    """
    people = len(unseen.group.unique())
    if not model.used or people < MIN_ROWS:
        return []
    count = int(np.clip(MAX_VALUES // len(model.used), *LINK_ROWS))
    generator = torch_generator(model.params.seed, "lost links")
    before, after = (_correlations(model, r.sample(count, generator)) for r in (training, unseen))
    closest = np.abs(np.nan_to_num(before)).argmax(0)
    before, after = (own[closest, np.arange(len(closest))] for own in (before, after))
    error = -special.ndtri(LEVEL / len(before)) / (min(people, count) - 3) ** 0.5
    most = np.tanh(np.arctanh((after * np.sign(before)).clip(-0.999, 0.999)) + error)
    lost = (np.abs(before) >= STRONG_LINK) & (most < np.abs(before) / 2)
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
        if lost[i]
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
    if model.representation.vae is not None or sources is None or names is None:
        return None
    found = {names[sources[latent]] for latent in latents}
    return found.pop() if len(found) == 1 else None
