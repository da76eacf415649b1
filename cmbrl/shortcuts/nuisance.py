"""Check a nuisance that the user names, and remove it as a shortcut that was found would be."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cmbrl.errors import InputError, listing
from cmbrl.learners.protocol import squared_error
from cmbrl.shortcuts.attempts import Attempt, Fitter, restoring
from cmbrl.shortcuts.axes import Projection, is_graded, nearest_axes
from cmbrl.shortcuts.balancing import Balancing
from cmbrl.shortcuts.findings import Finding, cost_of, describe_cost
from cmbrl.shortcuts.probe import label_indicators, within_label
from cmbrl.shortcuts.remedy import Remedy
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.outputs import normal_scores
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU

MIN_KNOWN, MAX_LEVELS = 20, 30
FEW_VALUES = 3
"""A number with no more values than this is a category."""
SAME = 0.99
"""A column is the nuisance itself if it explains this share of its variance."""
LEAKS = 3.3
"""Standard errors, from which the nuisance is taken to move a latent."""
OTHER = "(other)"


def encoded(name: str, cells: pd.Series, training: Rows) -> Nuisance:
    """Number a category's levels by the training rows, and refuse what cannot be removed."""
    own = cells.iloc[training.origin.cpu().numpy()]
    if (known := int(own.count())) < MIN_KNOWN:
        raise InputError(
            f"The nuisance {name!r} is known in {known} of the rows that train the model, and "
            f"needs {MIN_KNOWN}. Some rows are held out, so give it for 30 or more."
        )
    if own.nunique() < 2:
        raise InputError(f"The nuisance {name!r} is constant, so no model can lean on it.")
    if cells.dtype.kind == "f" and own.nunique() > FEW_VALUES:
        values = (cells - own.mean()) / own.std()
        found = Nuisance(name, None, torch.tensor(values.to_numpy(), dtype=torch.float32))
    else:
        found = _category(name, cells, training)
    rows = training.to(CPU).take(torch.from_numpy(own.notna().to_numpy().copy()))
    label = label_indicators(rows) if rows.classes else rows.y[:, None]
    columns = found.columns(rows.origin)
    if max(_explained(label, columns), _explained(columns, label)) > SAME:
        raise InputError(
            f"The nuisance {name!r} repeats the label in the rows where it is known, so nothing "
            "tells the two apart. Give it for rows in which they disagree."
        )
    return found


def _category(name: str, cells: pd.Series, training: Rows) -> Nuisance:
    """Levels that too few people have are joined, as the names of the others are stored."""
    text = cells.map(lambda v: f"{v:g}" if isinstance(v, float) else str(v), na_action="ignore")
    own = text.iloc[training.origin.cpu().numpy()].to_numpy()
    people = pd.Series(training.group.cpu().numpy()).groupby(own).nunique()
    common = people[people >= MIN_PEOPLE].sort_values(ascending=False, kind="stable")[:MAX_LEVELS]
    levels = sorted(common.index) + [OTHER] * (len(common) < len(people))
    if len(levels) < 2:
        raise InputError(
            f"No value of the nuisance {name!r} is shared by {MIN_PEOPLE} rows or groups. It "
            "must be a number, or have a few categories."
        )
    other = len(levels) - 1 if levels[-1] == OTHER else np.nan
    codes = text.map({level: i for i, level in enumerate(levels)}).astype(float)
    codes = codes.mask(codes.isna() & text.notna(), other)
    return Nuisance(name, levels, torch.tensor(codes.to_numpy(), dtype=torch.float32))


def _explained(values: Tensor, given: Tensor) -> float:
    """Give the share of the variance of `values` that a regression on `given` explains."""
    values, given = (v.double() - v.double().mean(0) for v in (values, given))
    left = values - given @ (torch.linalg.pinv(given) @ values)
    return float(1 - left.square().sum() / values.square().sum()) if values.any() else 0.0


def empty_groups(nuisance: Nuisance, rows: Rows, labels: list[str]) -> list[str]:
    """Note the levels in which a class is missing, although chance would have put it there."""
    level, names = nuisance.grouped(rows.origin)
    level, y = level[rows.origin], rows.y
    counts = pd.crosstab(level[level >= 0].numpy(), y[level >= 0].numpy())
    expected = np.outer(counts.sum(axis=1), counts.sum()) / counts.to_numpy().sum()
    empty = np.argwhere((counts < expected / 100) & (expected >= MIN_PEOPLE))
    return [
        f"Hardly a row of the class {labels[counts.columns[k]]!r} has {nuisance.name} = "
        f"{names[counts.index[i]]!r}, so there the two cannot be told apart. The rows with that "
        "value count for little in training."
        for i, k in empty[:MIN_PEOPLE]
    ]


def balancing_for(nuisances: list[Nuisance], rows: Rows) -> Balancing:
    """The classes get equal weights, since the worst group is most often in the rarest."""
    tables = [_positions(nuisance, rows) for nuisance in nuisances]
    return Balancing.fit(lambda some: torch.cat(tables, 1)[some.origin], rows, equal_classes=True)


def _positions(nuisance: Nuisance, training: Rows) -> Tensor:
    """Give each origin's own value where it is known, and else its estimate. A number may curve."""
    columns = nuisance.columns(torch.arange(len(nuisance.values)))
    if nuisance.levels is None:
        known = nuisance.values[training.origin.cpu()]
        known = known[~known.isnan()].sort().values
        rank = torch.searchsorted(known, columns.nan_to_num()).clamp(max=len(known) - 1)
        score = normal_scores(known).float()[rank] + 0 * columns
        columns = torch.cat([columns.clamp(-3, 3), score, score**2 / 2], 1)
    if nuisance.scores is None:
        return columns.nan_to_num()
    unknown = columns[:, :1].isnan()
    return torch.cat([columns.nan_to_num(), unknown, unknown * nuisance.scores], 1)


def _estimate(nuisance: Nuisance, rows: Rows) -> Tensor:
    """Give the nuisance itself, or the probe's scores if it is unknown in most rows."""
    columns = nuisance.columns(rows.origin)
    if nuisance.scores is not None and columns.isnan().float().mean() > 0.5:
        return nuisance.scores[rows.origin]
    return torch.where(columns.isnan(), columns.nanmean(0), columns)


def _copies(nuisance: Nuisance, rows: Rows) -> list[int]:
    """List the latents that are the nuisance itself, such as one that the user strikes out."""
    columns = nuisance.columns(rows.origin)
    known = (~columns[:, 0].isnan()).nonzero()[:2_000, 0]
    x, is_same = rows.x[known], partial(_explained, columns[known])
    sources = [own for own in rows.by_source() if 2 * len(own) < len(known)]
    return [latent for own in sources if is_same(x[:, own]) > SAME for latent in own]


def _leak(estimate: Tensor, rows: Rows, dropped: list[int]) -> Projection | None:
    """Take out the directions in which the nuisance moves the latents, at the same label."""
    s, z = within_label(estimate, rows).double(), within_label(rows.x, rows).double()
    moved = (torch.cosine_similarity(z[..., None], s[:, None], 0).abs() * len(s) ** 0.5).amax(1)
    columns = [i for i, own in enumerate(moved) if own > LEAKS and i not in dropped]
    columns = [i for i in columns if is_graded(rows.x[:, i])]
    if len(columns) <= s.shape[1]:
        return None
    moves, own = torch.linalg.pinv(s) @ z[:, columns], z[:, columns]
    axes = torch.linalg.solve(own.T @ own + torch.eye(len(columns)), moves.T)
    whole = torch.zeros(2, rows.x.shape[1], s.shape[1])
    whole[0, columns], whole[1, columns] = (
        (axes @ torch.linalg.pinv(moves @ axes)).float(),
        moves.T.float(),
    )
    return Projection(whole[0], whole[1].T)


def remove_nuisances(
    nuisances: list[Nuisance], plain: Attempt, fitter: Fitter
) -> tuple[Attempt, list[Finding]]:
    """Reweight the rows. Where the nuisance leaks linearly, a projection may cost less.

    The error under those weights decides, which is that in a domain where the nuisance says nothing
    of the label.
    """
    rows = fitter.rows.to(CPU)
    copies = [_copies(nuisance, rows) for nuisance in nuisances]
    dropped = sorted({latent for own in copies for latent in own})
    if kept := set(dropped) & set(rows.hints.keep):
        names = [n.name for n, own in zip(nuisances, copies, strict=True) if kept & set(own)]
        raise InputError(f"data.keep names a column that is the nuisance {listing(names)}.")
    estimate = torch.cat([_estimate(nuisance, rows) for nuisance in nuisances], 1)
    balancing, axes = balancing_for(nuisances, rows), (nearest_axes(rows.x, estimate),)
    remedies = [Remedy(dropped, (balancing,), axes)]
    if (rows.hints.removable or not rows.classes) and (leak := _leak(estimate, rows, dropped)):
        remedies += [Remedy(dropped, (balancing, leak)), Remedy(dropped, (leak,))]
    balanced = balancing(rows)

    def balanced_error(attempt: Attempt) -> float:
        return squared_error(attempt.fit.out_of_fold + restoring(balanced, attempt.rows), balanced)

    result = min(map(fitter.attempt, remedies), key=balanced_error)
    cost, findings = cost_of(result, plain), []
    for nuisance, own in zip(nuisances, copies, strict=True):
        is_done = bool(own) or nuisance.probe is None or nuisance.probe.is_useful
        evidence = (
            f"It was named as a nuisance. Without leaning on it, {describe_cost(result, plain)}."
        )
        evidence += " It could not be learnt for the rows that lack it." * (not is_done)
        findings.append(Finding("nuisance", own, None, is_done, evidence, cost, nuisance.name))
    return result, findings
