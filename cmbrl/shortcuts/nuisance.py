"""Read a nuisance that the user names, and remove it as a shortcut that was found would be."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cmbrl.errors import InputError, listing
from cmbrl.learners.base import squared_error
from cmbrl.shortcuts.directions import is_continuous, nearest_axes
from cmbrl.shortcuts.findings import Finding, cost_of
from cmbrl.shortcuts.reliance import ValueEffects
from cmbrl.shortcuts.remedy import Attempt, Balancing, Fitter, Projection, Remedy, restoring
from cmbrl.utils.adjustment import (
    label_indicators,
    r_squared,
    variance_of,
    weights_of,
    within_label,
    z_scores,
)
from cmbrl.utils.groups import sums_by
from cmbrl.utils.linear import ridge
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.outputs import normal_scores, observed
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, one_thread

MIN_KNOWN = 20
"""The fewest training rows in which a nuisance must be known."""
MAX_LEVELS = 30
NAMED_PEOPLE = 100
"""Among more values than that, one is scored as a group of its own if so many people have it."""
SAME = 0.99
"""One thing is a copy of another if it explains this share of its variance."""
LEAK_Z = 3.3
"""The nuisance moves a latent if their correlation is this many standard errors."""
LACK_OF_FIT = 0.01
"""Numbers are codes if a curve through them misses this share of the label's variance."""


@one_thread()
def with_estimates(
    nuisances: list[Nuisance],
    labelled: dict[str, str],
    training: Rows,
    validation: Rows,
    labels: list[str],
    seed: int,
) -> tuple[list[Nuisance], list[str]]:
    """Estimate each nuisance wherever it is unknown. Also gives notes for the user.

    `labelled` maps a nuisance to the concept that it labels in some rows. The two become one.
    """
    if not nuisances:
        return [], []
    from cmbrl.shortcuts.probe import estimate_nuisance  # It imports scikit-learn, which is slow.

    found, notes = {own.name: own for own in nuisances}, []
    for name in sorted(found, key=labelled.__contains__):
        guess = None
        if name in labelled and (concept := found.pop(labelled[name], None)):
            guess = _estimate(concept, torch.arange(len(concept.values))).nan_to_num()
        found[name] = estimate_nuisance(found[name], training, [validation], seed, guess)
    for nuisance in found.values():
        notes += _empty_groups(nuisance, training, labels) if labels else []
        if (probe := nuisance.probe) and probe.of_phrases is not None:
            source = "the phrases" if probe.of_phrases >= probe.quality else "the labelled rows"
            notes.append(
                f"In the {probe.known} labelled training rows, {labelled[nuisance.name]} picks out "
                f"{nuisance.name!r} with {probe.measure} of {probe.of_phrases:.2f}. The other rows "
                f"are estimated from {source}, with {probe.measure} of {probe.quality:.2f}."
            )
        if probe and not probe.is_useful:
            notes.append(
                f"The nuisance {nuisance.name!r} could not be learnt from the {probe.known} "
                "training rows in which it is known, so the model may still lean on it. Give it "
                "for more rows."
            )
    return list(found.values()), notes


@one_thread()
def read_nuisance(
    name: str, column: pd.Series, training: Rows, validation: Rows, labels: list[str]
) -> Nuisance:
    """Encode a column that has a value for each origin, and refuse what cannot be removed.

    `labels` names the classes, if there are any.
    """
    own = column.iloc[training.origin.cpu().numpy()]
    if own.count() < MIN_KNOWN:
        raise InputError(
            f"The nuisance {name!r} is known in {own.count()} of the rows that train the model, "
            f"and needs {MIN_KNOWN}. Some rows are held out, so give it for 30 or more."
        )
    if own.nunique() < 2:
        raise InputError(f"The nuisance {name!r} is constant, so no model can lean on it.")
    if column.dtype.kind == "f" and own.nunique() > 3:
        found = _number(name, column, training, validation, labels)
    elif own.value_counts().max() >= MIN_PEOPLE:
        found = _category(name, column, training, validation, labels)
    else:
        raise InputError(
            f"No value of the nuisance {name!r} is shared by {MIN_PEOPLE} rows. It must be a "
            "number, or have a few categories."
        )
    if _repeats_label(found, training.take(torch.tensor(own.notna().to_numpy()))):
        raise InputError(
            f"The nuisance {name!r} repeats the label in the rows where it is known, so nothing "
            "tells the two apart. Give it for rows in which they disagree."
        )
    return found


def _repeats_label(nuisance: Nuisance, rows: Rows) -> bool:
    label = label_indicators(rows) if rows.classes else rows.y[:, None]
    columns = nuisance.columns(rows.origin)
    return max(r_squared(label, columns, rows), r_squared(columns, label, rows)) > SAME


def _number(
    name: str, column: pd.Series, training: Rows, validation: Rows, labels: list[str]
) -> Nuisance:
    """Standardise the numbers, unless they turn out to be the codes of a category."""
    codes = torch.from_numpy(column.factorize()[0])
    known = training.take(codes[training.origin] >= 0)
    own = column.iloc[known.origin.numpy()]
    values = torch.tensor(((column - own.mean()) / own.std()).to_numpy(), dtype=torch.float32)
    number = Nuisance(name, None, values)
    if len(own) - own.nunique() < MIN_KNOWN:
        return number
    # Test the lack of fit: whether the values tell more of the label than a curve through them.
    label, curve = balancing_for([number], known).label_and_estimate(known)
    residuals, variance = known.with_x(label - curve), variance_of(label, known)
    effects = ValueEffects(residuals, label[:, :0], codes[known.origin], variance)
    if not effects.exceeds(LACK_OF_FIT):
        return number
    category = _category(name, column, training, validation, labels)
    if _repeats_label(category, known):  # The equal values are then those of copied rows.
        return number
    if len(own) < 2 * own.nunique():  # Too few rows share a code to balance it, but not to measure.
        return replace(number, codes=codes)
    return category


def _category(
    name: str, column: pd.Series, training: Rows, validation: Rows, labels: list[str]
) -> Nuisance:
    """Join a few rare values into one level. Many are target-encoded, so that each still counts.

    So are several values that a probe must estimate. A score for each would span the honest signal
    too, and the weights would remove it.
    """
    text = column.map(_as_text, na_action="ignore")
    codes = torch.from_numpy(text.factorize()[0])
    known = training.take(codes[training.origin] >= 0)
    own = text.iloc[known.origin.numpy()].to_numpy()
    people = pd.Series(known.group.numpy()).groupby(own).nunique()
    common = people[people >= MIN_PEOPLE].nlargest(MAX_LEVELS)
    rare_share = weights_of(known)[torch.tensor(~pd.Index(own).isin(common.index))].sum()
    are_many = len(people) - len(common) > 1 and rare_share > 1 / MAX_LEVELS
    are_estimated = len(known) < len(training) and len(people) > (known.classes or 2)
    encoding = _target_encoding(codes, known, validation)

    # The other values get levels after the common ones. `other` is each row's among them.
    other_levels, other = [], torch.tensor(torch.nan)
    if are_many:
        common = common[common >= NAMED_PEOPLE]
        ends = map(repr, labels) if labels else ("a low label", "a high label")
        other_levels = [f"(values that go with {end})" for end in ends]
        other = encoding.argmax(1) if labels else encoding[:, 0] > 0
        other = torch.where(encoding[:, 0].isnan(), torch.nan, other)
    elif len(common) < len(people):
        other_levels, other = ["(other)"], torch.tensor(0)
    levels = sorted(common.index)
    values = torch.tensor(text.map({v: i for i, v in enumerate(levels)}).to_numpy(np.float32))
    values = torch.where(values.isnan() & (codes >= 0), len(levels) + other, values)
    found = Nuisance(name, levels + other_levels, values, codes=codes)
    if are_many or are_estimated:
        return replace(found, encoding=encoding[:, 1:] if labels else encoding)
    return found


def _as_text(value: object) -> str:
    """Write 3.0 as 3, and lose no digit of any number."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _target_encoding(codes: Tensor, known: Rows, validation: Rows) -> Tensor:
    """Give each origin the mean label of its value, in standard scores. NaN if it has none.

    The row's own label is in that mean on purpose. The mean is then a sufficient statistic: given
    it, the label says no more about the value, however few rows share it. The validation rows join
    the final fit, so they need such means too, but have no part in those of the training rows.
    """

    def means(rows: Rows) -> Tensor:
        rows = rows.take(codes[rows.origin] >= 0)
        value, weight = codes[rows.origin], weights_of(rows).float()[:, None]
        count = int(codes.max()) + 2  # The last, which the code -1 reads, stays empty.
        totals = sums_by(value, weight * observed(rows.y, rows.classes or 1), count)
        return (totals / sums_by(value, weight, count))[codes]

    found = means(known.joined(validation.clipped()))
    own, weight = means(known)[known.origin], weights_of(known).float()
    found[known.origin] = own
    centre = weight @ own
    return (found - centre) / (weight @ (own - centre).square()).sqrt().clamp(min=1e-6)


def _empty_groups(nuisance: Nuisance, rows: Rows, labels: list[str]) -> list[str]:
    """Note the levels in which a class is missing, although chance would have put it there."""
    level, names = nuisance.grouped(rows.origin)
    level = level[rows.origin]
    people = torch.stack([level, rows.y, rows.group], 1)[level >= 0].unique(dim=0).numpy()
    counts = pd.crosstab(people[:, 0], people[:, 1])
    expected = np.outer(counts.sum(axis=1), counts.sum()) / counts.to_numpy().sum()
    empty = np.argwhere((counts < expected / 100) & (expected >= MIN_PEOPLE))
    return [
        f"Hardly a row of the class {labels[counts.columns[k]]!r} has {nuisance.name} = "
        f"{names[counts.index[i]]!r}, so there the two cannot be told apart. The rows with that "
        "value count for little in training."
        for i, k in empty[:5]
    ]


def balancing_for(nuisances: list[Nuisance], rows: Rows, equal_classes: bool = True) -> Balancing:
    """Fit the weights. Equal classes help the worst group, which is mostly in the rarest."""
    features = torch.cat([_propensity_features(nuisance, rows) for nuisance in nuisances], 1)
    return Balancing.fit(lambda some: features[some.origin], rows, equal_classes)


def _propensity_features(nuisance: Nuisance, training: Rows) -> Tensor:
    """Give each origin's own value where it is known, and else the probe's estimate.

    A number also gets a parabola in the normal score of its rank, so that its effect may curve.
    """
    columns = nuisance.columns(torch.arange(len(nuisance.values)))
    unknown = columns[:, :1].isnan()
    if columns.shape[1] == 1 and not nuisance.has_indicators:
        known = columns[training.origin.cpu(), 0]
        known = known[~known.isnan()].sort().values
        rank = torch.searchsorted(known, columns.nan_to_num()).clamp(max=len(known) - 1)
        score = normal_scores(known).float()[rank]
        columns = torch.cat([columns.clamp(-3, 3), score, score**2 / 2], 1)
    columns = torch.where(unknown, 0, columns)
    if nuisance.scores is None:
        return columns
    return torch.cat([columns, unknown, unknown * nuisance.scores], 1)


def remove_nuisances(
    nuisances: list[Nuisance], plain: Attempt, fitter: Fitter
) -> tuple[Attempt, list[Finding]]:
    """Reweight the rows. Where the nuisance leaks linearly, a projection may cost less.

    The error under those weights decides, which is that in a domain where the nuisance says nothing
    of the label. The findings count as removed only after `measure_reliance`.
    """
    rows = fitter.rows.to(CPU)
    copies = {nuisance.name: _copies(nuisance, rows) for nuisance in nuisances}
    if names := [name for name, own in copies.items() if set(own) & set(rows.hints.keep)]:
        raise InputError(f"data.keep names a column that is the nuisance {listing(names)}.")
    dropped = sorted({latent for own in copies.values() for latent in own})
    estimate = torch.cat([_estimate(nuisance, rows.origin) for nuisance in nuisances], 1)
    balancing = balancing_for(nuisances, rows)
    remedies = [Remedy(dropped, (balancing,), (nearest_axes(rows.x, estimate),))]
    if (rows.hints.removable or not rows.classes) and (leak := _leak(estimate, rows, dropped)):
        remedies += [Remedy(dropped, (balancing, leak)), Remedy(dropped, (leak,))]
    balanced = balancing(rows)

    def balanced_error(attempt: Attempt) -> float:
        return squared_error(attempt.fit.out_of_fold + restoring(balanced, attempt.rows), balanced)

    result = min(map(fitter.attempt, remedies), key=balanced_error)
    cost, words = cost_of(result, plain)
    evidence = f"It was named as a nuisance. After the correction, {words}."
    return result, [
        Finding("nuisance", own, None, False, evidence, cost, name) for name, own in copies.items()
    ]


def _estimate(nuisance: Nuisance, origin: Tensor) -> Tensor:
    """Give the nuisance itself, or the probe's scores if it is unknown in most rows."""
    columns = nuisance.columns(origin)
    if nuisance.scores is not None and columns.isnan().float().mean() > 0.5:
        return nuisance.scores[origin]
    return torch.where(columns.isnan(), columns.nanmean(0), columns)


def _copies(nuisance: Nuisance, rows: Rows) -> list[int]:
    """List the latents that are the nuisance itself, such as one that the user strikes out."""
    known = rows.take(nuisance.columns(rows.origin)[:, 0].isfinite().nonzero()[:2_000, 0])
    columns = nuisance.columns(known.origin)
    sources = [own for own in rows.by_source() if 2 * len(own) < len(known)]
    copies = [own for own in sources if r_squared(columns, known.x[:, own], known) > SAME]
    # A column of its codes is no linear function of the indicators, but has one value for each.
    by_value = pd.DataFrame(known.x.numpy()).groupby(nuisance.distinct(known.origin).numpy())
    if nuisance.codes is not None and 2 * by_value.ngroups < len(known.group.unique()):
        is_determined = (by_value.max() == by_value.min()).all().to_numpy()
        free = [own for own in sources if not set(own) & set(rows.hints.keep)]
        copies += [own for own in free if is_determined[own].all() and known.x[:, own].std(0).any()]
    return sorted({latent for own in copies for latent in own})


def _leak(estimate: Tensor, rows: Rows, dropped: list[int]) -> Projection | None:
    """Project out the directions in which the nuisance moves the latents, at the same label."""
    s, z = within_label(estimate, rows).double(), within_label(rows.x, rows).double()
    largest_z = torch.stack([z_scores(z, own[:, None], rows) for own in s.T]).abs().amax(0)
    moved = (largest_z > LEAK_Z).nonzero()[:, 0].tolist()
    columns = [i for i in moved if i not in dropped and is_continuous(rows.x[:, i])]
    if len(columns) <= s.shape[1]:
        return None
    root = (weights_of(rows)[:, None] * len(rows)).sqrt()
    s, z = root * s, root * z[:, columns]
    moves, axes = ridge(s, z), ridge(z, s, penalty=1)
    return Projection.among(rows.x.shape[1], columns, axes @ (moves @ axes).pinverse(1e-9), moves)
