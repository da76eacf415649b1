"""Fit the blend: try the members on left-out training domains, then fit them as that suggests."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from cmbrl.learners.blend.ensemble import Blend
from cmbrl.learners.blend.members import Member, knots_of, members_for, viewed
from cmbrl.learners.blend.mixture import Mixture
from cmbrl.learners.blend.pruning import filler, smallest_harmless
from cmbrl.learners.network import NetworkLearner, fit_constant
from cmbrl.learners.protocol import Fit, Learner, Trial, squared_error
from cmbrl.params.schema import PredictorParams
from cmbrl.utils.folds import Folds, domain_folds
from cmbrl.utils.progress import run_in_background
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator

TRIAL_ROWS = 30_000


class BlendLearner(Learner):
    """Left-out domains choose the members' complexity, their weights, calibration and pruning.

    Ordinary folds would reward a member that learns the domains by heart. They choose only where
    the domains are too few or too unequal to leave one out.
    """

    name = "blend"

    def __init__(self, params: PredictorParams) -> None:
        self.params = params

    def fit(self, rows: Rows, folds: Folds, seed: int, offset: Tensor | None = None) -> Fit:
        if offset is None:
            return self.fit_selection(rows, [list(range(rows.x.shape[1]))], folds, seed)[1]
        if rows.classes is None:  # Each member would have a precision of its own to combine.
            return NetworkLearner(self.params).fit(rows, folds, seed, offset)
        members = members_for(rows, self.params)
        return _blended(members, _fit_members(members, rows, folds, seed, offset), rows, offset)

    def fit_selection(
        self, rows: Rows, selections: list[list[int]], folds: Folds, seed: int
    ) -> tuple[list[int], Fit]:
        widest = selections[-1]
        if not widest:
            return [], fit_constant(rows.with_columns([]))
        rows = rows.with_columns(widest)
        sample = rows.sample(TRIAL_ROWS, torch_generator(seed, "trial rows"))
        by_domain = domain_folds(sample, folds.count, seed)
        if by_domain is None:
            sample = rows
        trial_folds, members = by_domain or folds, members_for(rows, self.params)
        fits = _fit_members(members, sample, trial_folds, seed)
        trial, sample = _assemble(members, fits, sample, _mixture(fits, sample)), sample.to(CPU)

        def held_out(x: Tensor) -> Tensor:
            parts = enumerate(trial_folds.held_out)
            outputs = [trial.member_outputs(x[part.cpu()], k).transpose(0, 1) for k, part in parts]
            return trial_folds.in_row_order(outputs).transpose(0, 1).cpu()

        def calibrated(x: Tensor) -> Tensor:
            return Mixture.fit(outputs := held_out(x), sample)(outputs)

        position = {column: i for i, column in enumerate(widest)}
        choices = [[position[column] for column in columns] for columns in selections]
        kept = smallest_harmless(choices, sample, calibrated)
        if not kept:
            return [], fit_constant(rows.with_columns([]))
        if by_domain is None and len(kept) == len(widest):
            return widest, _blended(members, fits, rows)
        fill = filler(sample.x, kept)
        outputs = held_out(fill(sample.x[:, kept]))
        mixture, rows = Mixture.fit(outputs, sample), rows.with_columns(kept)
        chosen = zip(members, fits, mixture.weights, strict=True)
        members = [member.limited_as(fit) for member, fit, weight in chosen if weight]
        final = replace(mixture, weights=[weight for weight in mixture.weights if weight])
        fit = _as_fit(members, _fit_members(members, rows, folds, seed), rows, final)
        if by_domain is not None:
            tried, error = replace(trial, mixture=mixture), squared_error(mixture(outputs), sample)
            left_out = Trial(
                sample.origin, by_domain.fold, lambda z, k: tried.outputs(fill(z), k), error
            )
            fit = replace(fit, trial=left_out)
        return [widest[i] for i in kept], fit


def _fit_members(
    members: list[Member], rows: Rows, folds: Folds, seed: int, offset: Tensor | None = None
) -> list[Fit]:
    """Fit the first member beside the others, which take turns because they share Python's lock."""
    knots = knots_of(rows.x)

    def fit(member: Member) -> Fit:
        seen = rows.with_x(viewed(rows.x, member.view, knots))
        return member.learner.fit(seen, folds, seed, offset)

    with run_in_background(partial(fit, members[0])) as first:
        others = [fit(member) for member in members[1:]]
        return [first.result(), *others]


def _held_out(fits: list[Fit]) -> Tensor:
    return torch.stack([fit.out_of_fold.detach().cpu() for fit in fits])


def _mixture(fits: list[Fit], rows: Rows, offset: Tensor | None = None) -> Mixture:
    return Mixture.fit(_held_out(fits), rows.to(CPU), None if offset is None else offset.cpu())


def _assemble(members: list[Member], fits: list[Fit], rows: Rows, mixture: Mixture) -> Blend:
    names, views = [m.name for m in members], [m.view for m in members]
    return Blend(names, views, [fit.ensemble for fit in fits], knots_of(rows.x).cpu(), mixture)


def _as_fit(members: list[Member], fits: list[Fit], rows: Rows, mixture: Mixture) -> Fit:
    """Join the members' fits. The curve is the longest of theirs."""
    curve = max((fit.curve for fit in fits), key=len)
    out_of_fold = mixture(_held_out(fits)).to(rows.x.device)
    return Fit(_assemble(members, fits, rows, mixture), out_of_fold, curve)


def _blended(
    members: list[Member], fits: list[Fit], rows: Rows, offset: Tensor | None = None
) -> Fit:
    """Weigh the fits by their own held-out outputs, and leave out those that get no weight."""
    mixture = _mixture(fits, rows, offset)
    used = [i for i, weight in enumerate(mixture.weights) if weight]
    mixture = replace(mixture, weights=[mixture.weights[i] for i in used])
    return _as_fit([members[i] for i in used], [fits[i] for i in used], rows, mixture)
