"""Check a nuisance that the user names, and remove it as a shortcut that was found would be."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from cmbrl.errors import InputError, listing
from cmbrl.learners.protocol import squared_error
from cmbrl.nn.cells import weights_of
from cmbrl.shortcuts.attempts import Attempt, Fitter, restoring
from cmbrl.shortcuts.axes import Projection, is_graded, nearest_axes
from cmbrl.shortcuts.balancing import Balancing
from cmbrl.shortcuts.findings import Finding, cost_of, describe_cost
from cmbrl.shortcuts.probe import explained, label_indicators, within_label, z_scores
from cmbrl.shortcuts.reliance import TOLERANCE, Reliance, ValueEffects, variance_of
from cmbrl.shortcuts.remedy import Remedy
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.outputs import normal_scores, observed
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU

MIN_KNOWN, MAX_LEVELS = 20, 30
NAMED_PEOPLE = 100
"""Among many values, one is scored as a group of its own if so many people have it."""
FEW_VALUES = 3
"""A number with no more values than this is a category."""
SAME = 0.99
"""A column is the nuisance itself if it explains this share of its variance."""
LEAKS = 3.3
"""Standard errors, from which the nuisance is taken to move a latent."""
LACK_OF_FIT = 0.01
"""Numbers are codes if a curve through them misses this share of the label's variance."""
OTHER = "(other)"


def encoded(
    name: str, cells: pd.Series, training: Rows, validation: Rows, labels: list[str]
) -> Nuisance:
    """Read it as a number or as a category, and refuse what cannot be removed."""
    own = cells.iloc[training.origin.cpu().numpy()]
    if (known := int(own.count())) < MIN_KNOWN:
        raise InputError(
            f"The nuisance {name!r} is known in {known} of the rows that train the model, and "
            f"needs {MIN_KNOWN}. Some rows are held out, so give it for 30 or more."
        )
    if own.nunique() < 2:
        raise InputError(f"The nuisance {name!r} is constant, so no model can lean on it.")
    rows = training.take(torch.from_numpy(own.notna().to_numpy().copy()))
    if cells.dtype.kind == "f" and own.nunique() > FEW_VALUES:
        values = torch.tensor(((cells - own.mean()) / own.std()).to_numpy(), dtype=torch.float32)
        found = Nuisance(name, None, values)
        codes = torch.from_numpy(cells.factorize()[0])
        if known - own.nunique() >= MIN_KNOWN and _are_codes(found, codes, rows):
            category = _category(name, cells, training, validation, labels)
            # Values that never have two labels are those of copied rows. Codes that few rows share
            # cannot be balanced, but what is left of them can be measured.
            if not _repeats_label(category, rows):
                found = category if 2 * own.nunique() <= known else replace(found, codes=codes)
    elif own.value_counts().max() >= MIN_PEOPLE:
        found = _category(name, cells, training, validation, labels)
    else:
        raise InputError(
            f"No value of the nuisance {name!r} is shared by {MIN_PEOPLE} rows. It must be a "
            "number, or have a few categories."
        )
    if _repeats_label(found, rows):
        raise InputError(
            f"The nuisance {name!r} repeats the label in the rows where it is known, so nothing "
            "tells the two apart. Give it for rows in which they disagree."
        )
    return found


def _repeats_label(nuisance: Nuisance, rows: Rows) -> bool:
    label = label_indicators(rows) if rows.classes else rows.y[:, None]
    columns = nuisance.columns(rows.origin)
    return max(explained(label, columns, rows), explained(columns, label, rows)) > SAME


def _are_codes(number: Nuisance, codes: Tensor, rows: Rows) -> bool:
    """Test the lack of fit: whether the values tell more of the label than a curve through them."""
    label, estimate = balancing_for([number], rows).label_and_estimate(rows)
    variance = variance_of(label, rows)
    effects = ValueEffects(
        rows.with_x(label - estimate), label[:, :0], codes[rows.origin], variance
    )
    return effects.share() > LACK_OF_FIT and effects.interval()[0] > 0


def _category(
    name: str, cells: pd.Series, training: Rows, validation: Rows, labels: list[str]
) -> Nuisance:
    """Join a few rare values into one level. Many are target-encoded, so that each still counts.

    So are several values that a probe must estimate. A score for each would span the honest signal
    too, and the weights would remove it.
    """
    text = cells.map(_spelt, na_action="ignore")
    codes = torch.from_numpy(text.factorize()[0])
    rows = training.take(codes[training.origin] >= 0)
    own = text.iloc[rows.origin.numpy()].to_numpy()
    people = pd.Series(rows.group.numpy()).groupby(own).nunique()
    common = people[people >= MIN_PEOPLE].sort_values(ascending=False, kind="stable")[:MAX_LEVELS]
    rare = weights_of(rows)[torch.tensor(~pd.Index(own).isin(common.index))].sum()
    are_many = len(people) - len(common) > 1 and rare > 1 / MAX_LEVELS
    are_estimated = len(rows) < len(training) and len(people) > (rows.classes or 2)
    lift = _target_encoding(codes, rows, validation)
    if are_many:
        common = common[common >= NAMED_PEOPLE]
        other = (lift.argmax(1) if labels else lift[:, 0] > 0) + 0 * lift[:, 0]
        ends = map(repr, labels) if labels else ("a low label", "a high label")
        others = [f"(values that go with {end})" for end in ends]
    else:
        others = [OTHER] * (len(common) < len(people))
        other = torch.tensor(0 if others else torch.nan)
    levels = sorted(common.index)
    values = torch.tensor(text.map({v: i for i, v in enumerate(levels)}).to_numpy(np.float32))
    values = torch.where(values.isnan() & (codes >= 0), len(levels) + other, values)
    encoding = lift[:, bool(labels) :] if are_many or are_estimated else None
    return Nuisance(name, levels + others, values, encoding=encoding, codes=codes)


def _spelt(value: object) -> str:
    """Write 3.0 as 3, and lose no digit of any number."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _target_encoding(codes: Tensor, rows: Rows, validation: Rows) -> Tensor:
    """Give each row the mean label of its value, in standard scores.

    The row's own label is in that mean on purpose. The mean is then a sufficient statistic: given
    it, the label says no more about the value, however few rows share it. The validation rows join
    the final fit, so they need such means too, but have no part in those of the training rows.
    """

    def means(own: Rows) -> Tensor:
        own = own.take(codes[own.origin] >= 0)
        value, weight = codes[own.origin], weights_of(own).float()[:, None]
        sums = torch.zeros(int(codes.max()) + 2, 1 + (own.classes or 1))  # The last is for -1.
        sums.index_add_(0, value, weight * pad(observed(own.y, own.classes or 1), (1, 0), value=1))
        return (sums[:, 1:] / sums[:, :1])[codes]

    found, weight = means(rows.joined(validation.clipped())), weights_of(rows).float()
    found[rows.origin] = own = means(rows)[rows.origin]
    centre = weight @ own
    return (found - centre) / (weight @ (own - centre).square()).sqrt().clamp(min=1e-6)


def empty_groups(nuisance: Nuisance, rows: Rows, labels: list[str]) -> list[str]:
    """Note the levels in which a class is missing, although chance would have put it there."""
    level, names = nuisance.grouped(rows.origin)
    level, y = level[rows.origin], rows.y
    people = torch.stack([level, y, rows.group], 1)[level >= 0].unique(dim=0).numpy()
    counts = pd.crosstab(people[:, 0], people[:, 1])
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
    if columns.shape[1] == 1 and not nuisance.has_indicators:
        known = columns[training.origin.cpu(), 0]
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
    known = rows.take(nuisance.columns(rows.origin)[:, 0].isfinite().nonzero()[:2_000, 0])
    columns = nuisance.columns(known.origin)
    sources = [own for own in rows.by_source() if 2 * len(own) < len(known)]
    same = [own for own in sources if explained(columns, known.x[:, own], known) > SAME]
    if nuisance.codes is not None:
        # A column of its codes is no linear function of the indicators, but has one value for each.
        by_value = pd.DataFrame(known.x.numpy()).groupby(nuisance.distinct(known.origin).numpy())
        decided = (by_value.max() == by_value.min()).all().to_numpy()
        decided = decided & (2 * by_value.ngroups < len(known.group.unique()))
        free = [own for own in sources if not set(own) & set(rows.hints.keep)]
        same += [own for own in free if decided[own].all() and known.x[:, own].std(0).any()]
    return sorted({latent for own in same for latent in own})


def _leak(estimate: Tensor, rows: Rows, dropped: list[int]) -> Projection | None:
    """Take out the directions in which the nuisance moves the latents, at the same label."""
    s, z = within_label(estimate, rows).double(), within_label(rows.x, rows).double()
    moved = torch.stack([z_scores(z, own[:, None], rows) for own in s.T]).abs().amax(0)
    columns = [i for i, own in enumerate(moved) if own > LEAKS and i not in dropped]
    columns = [i for i in columns if is_graded(rows.x[:, i])]
    if len(columns) <= s.shape[1]:
        return None
    s, z = (values * (weights_of(rows)[:, None] * len(rows)).sqrt() for values in (s, z))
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
    of the label. The findings count as removed only once `judged` has seen the final model.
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
    cost, evidence = cost_of(result, plain), "It was named as a nuisance."
    evidence += f" After the correction, {describe_cost(result, plain)}."
    return result, [
        Finding("nuisance", own, None, False, evidence, cost, nuisance.name)
        for nuisance, own in zip(nuisances, copies, strict=True)
    ]


def measured(nuisance: Nuisance, before: Rows, after: Rows) -> Reliance:
    """Measure two models' reliance on it. The rows' x holds their held-out outputs."""
    plain, final = (
        ValueEffects.on_prediction(rows, nuisance.distinct(rows.origin)) for rows in (before, after)
    )
    return Reliance(plain.share(), final.share(), final.interval())


def judged(finding: Finding, nuisance: Nuisance, reliance: Reliance) -> Finding:
    """Count it as removed if every row was reweighted, and the prediction does not follow it."""
    is_learnt = bool(finding.latents) or nuisance.probe is None or nuisance.probe.is_useful
    low, high = reliance.interval
    evidence = (
        f"{finding.evidence} Among rows with the same label, the nuisance explains "
        f"{reliance.after:.0%} ({low:.0%} to {high:.0%}) of the variance of the model's held-out "
        "predictions."
    )
    evidence += f" That is over {TOLERANCE:.0%}, so the model still follows it." * reliance.is_left
    evidence += " It could not be learnt for the rows that lack it." * (not is_learnt)
    return replace(finding, removed=is_learnt and not reliance.is_left, evidence=evidence)
