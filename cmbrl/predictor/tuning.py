"""Choose the learner, tune it, and prune the latents that it reads.

For the blend this is stacking: the members are cross-validated, and their held-out predictions
choose their complexity, their weights, the calibration and the pruning. Its folds are whole domains
if possible, since ordinary folds reward learning the domains by heart.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cmbrl.errors import InputError, unknown_name
from cmbrl.learners.base import CrossValidated, Learner, base_rate, cross_validate, squared_error
from cmbrl.learners.boosting import BoostingLearner
from cmbrl.learners.linear import LinearLearner
from cmbrl.learners.network import NetworkLearner
from cmbrl.learners.objectives.objective import Objective
from cmbrl.learners.objectives.training import OBJECTIVES
from cmbrl.learners.wrapped import WrappedLearner
from cmbrl.params.parse import override
from cmbrl.params.schema import Params, PredictorParams
from cmbrl.predictor.blend import Blend, BlendLearner, Member, Mixture, members_for
from cmbrl.shortcuts.remedy import Attempt
from cmbrl.utils.folds import DomainFolds, Folds, ForwardFolds
from cmbrl.utils.groups import MIN_GROUPS, Groups
from cmbrl.utils.linear import ridge
from cmbrl.utils.outputs import expected, observed
from cmbrl.utils.plugins import import_object, is_import_path, one_line
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU, torch_generator

TRIAL_ROWS = 50_000
MARGIN = 0.002
"""Pruning may cost this share of the error."""
UNTUNED_SHARE = 0.25
"""A few left-out domains are a small sample, and one odd one can stop the trees at once. So on a
table, this share of the weight goes to the first member as it was before the trial."""
SELECTION_PENALTY, SELECTION_PENALTY_HIGH_DIM = 0.5, 3.0
DECAYS, DECAY_STEPS = (1.0, 0.5, 0.2), 6
"""The weights that a period may have beside the next. The total decay is capped at that of six
periods."""
_BUILT_IN: dict[str, Any] = {"boosting": BoostingLearner, "linear": LinearLearner}
_NETWORK_OPTIONS = ("hidden", "max_steps", "batch_size", "learning_rate", "weight_decay")
"""They are also keys of `predictor`."""


class Tuned(NamedTuple):
    """A learner's settings and inputs, and what their choice produced along the way."""

    reads: list[int]
    learner: Learner
    """It is settled, but for what cross-validation chooses."""
    tried: CrossValidated | None = None
    """Its cross-validation on the same rows, if the tuning made one."""
    left_out: Tensor | None = None
    """Its outputs for the left-out domains, if the tuning made them."""


def trial_sample(rows: Rows, seed: int) -> Rows:
    return rows.sample(TRIAL_ROWS, torch_generator(seed, "trial rows"))


def prune(
    learner: Learner,
    rows: Rows,
    selections: list[list[int]],
    searched: Attempt | None,
    count: int,
    seed: int,
) -> Tuned:
    """Choose the smallest selection that costs the learner nothing, on `count` folds."""
    sample = trial_sample(rows, seed)
    folds = Folds(sample, count, seed)

    @cache
    def fitted(*columns: int) -> CrossValidated:
        if searched and len(searched.rows) == len(rows) and searched.reads == list(columns):
            return searched.fit
        return cross_validate(learner, sample.with_columns(list(columns)), folds, seed)

    reads = _smallest_harmless(selections, sample.to(CPU), fitted)
    return Tuned(reads, learner, fitted(*reads) if len(sample) == len(rows) else None)


@dataclass(frozen=True)
class Stacking:
    """The learner `blend` before its trial, which `tune` turns into a `BlendLearner`."""

    params: PredictorParams
    name = "blend"
    needs_domains = False

    def quick_fit(self, rows: Rows, folds: Folds, seed: int) -> CrossValidated:
        """Cross-validate a smaller blend, which stands in during the search for shortcuts."""
        if not rows.x.shape[1]:
            return cross_validate(LinearLearner(), rows, folds, seed)
        return _Trial(members_for(rows, self.params, quick=True), rows, folds, seed).result()

    def tune(
        self,
        rows: Rows,
        folds: Folds | None,
        selections: list[list[int]],
        final_rows: int,
        seed: int,
    ) -> Tuned:
        """Settle the blend on these folds or else ordinary ones, for a fit on `final_rows` rows.

        It reads one of the selections, each of which holds the one before it.
        """
        if not (widest := selections[-1]):
            return Tuned([], LinearLearner())
        rows = rows.with_columns(widest)
        if folds is None:
            rows = trial_sample(rows, seed)
            # Without a refit, the folds' models are the final one, and half the rows will not do.
            two_suffice = self.params.refit and len(rows) > TRIAL_ROWS / 2
            folds = Folds(rows, 2 if two_suffice else self.params.folds, seed)
        decay = self._decay(rows, folds, seed) if isinstance(folds, ForwardFolds) else 1.0
        trial = _Trial(members_for(rows, self.params), rows, folds, seed, decay)

        @cache
        def reading(*latents: int) -> CrossValidated:
            return trial.result(_inferred_from(trial.rows.x, [widest.index(i) for i in latents]))

        if not (reads := _smallest_harmless(selections, trial.rows, reading)):
            return Tuned([], LinearLearner())
        result = reading(*reads)
        # More rows allow more complexity, unless the domains' differences are what limits it.
        if isinstance(folds, DomainFolds):
            learner, untuned = trial.settled(result, growth=1), trial.learner.members[0]
            if rows.hints.removable:
                learner = learner.averaged_with(untuned, UNTUNED_SHARE)
            return Tuned(reads, learner, left_out=result.out_of_fold)
        learner = trial.settled(result, growth=final_rows / len(folds.training[0]))
        return Tuned(reads, learner, tried=result if reads == widest else None)

    def _decay(self, rows: Rows, folds: ForwardFolds, seed: int) -> float:
        """Choose how much less an older period counts, by a quick blend's error in the last fold.

        That fold has the longest past behind it, as the final model will.
        """
        members = members_for(rows, self.params, quick=True)

        def error(decay: float) -> float:
            trial = _Trial(members, rows, folds.last(), seed, decay)
            return squared_error(trial.result().out_of_fold, trial.rows)

        power = min(DECAY_STEPS / len(rows.domains), 1)
        return min((decay**power for decay in DECAYS), key=error)


class _Trial:
    """The members, fitted on folds. Its `rows` are those that a fold holds out."""

    def __init__(
        self, members: list[Member], rows: Rows, folds: Folds, seed: int, decay: float = 1.0
    ) -> None:
        self.rows, self.folds = rows.take(folds.scored).to(CPU), folds
        self.learner = BlendLearner(members, Mixture([], 1.0, [0.0], rows.classes), decay=decay)
        self.blend, self.fits = self.learner.fit_members(rows, folds, seed)
        centres = torch.stack([base_rate(rows.take(part)) for part in folds.training]).cpu()
        self.centres = centres[folds.fold[folds.scored.cpu()]]

    def result(self, x: Tensor | None = None) -> CrossValidated:
        """Weigh and calibrate the members by their held-out outputs, for the rows or `x`."""
        x, folds = self.rows.x if x is None else x, self.folds
        parts = enumerate(torch.searchsorted(folds.scored, part).cpu() for part in folds.held_out)
        each = [self.blend.member_outputs(x[part], k).transpose(0, 1) for k, part in parts]
        outputs = folds.in_row_order(each).transpose(0, 1).cpu()
        sources = folds.count if isinstance(folds, DomainFolds) else len(self.rows.group.unique())
        prior = [member.prior for member in self.learner.members]
        mixture = Mixture.fit(outputs, self.rows, prior, sources, self.centres)
        curve = max((fit.curve for fit in self.fits), key=len)
        return CrossValidated(replace(self.blend, mixture=mixture), curve, mixture(outputs), folds)

    def settled(self, result: CrossValidated, growth: float) -> BlendLearner:
        """Keep the members that have a weight, each as complex as its fit suggests."""
        assert isinstance(result.ensemble, Blend)
        mixture = result.ensemble.mixture
        members = [
            replace(member, learner=member.learner.fixed_at(fit, growth))
            for member, fit, weight in zip(
                self.learner.members, self.fits, mixture.weights, strict=True
            )
            if weight
        ]
        mixture = replace(mixture, weights=[weight for weight in mixture.weights if weight])
        return BlendLearner(members, mixture, result.curve, self.learner.decay)


def _smallest_harmless(
    selections: list[list[int]], rows: Rows, fitted: Callable[..., CrossValidated]
) -> list[int]:
    """Choose the first selection that is shown to lose nothing, or else the last, which is largest.

    `fitted(*columns)` cross-validates a model that reads only those columns. The tests chose the
    blanket on these very rows, which makes its loss optimistic. So a penalty is added to it, in
    proportion to the squared change in the predictions. Its gain is also capped at that change,
    which is what it would gain if the other columns were pure noise.
    """
    widest = selections[-1]
    if selections[0] == widest:
        return widest
    whole, target = expected(fitted(*widest).out_of_fold), observed(rows.y, rows.classes or 1)
    allowed = MARGIN * rows.weighted((target - whole).square().sum(1)).mean()
    groups = Groups.at_least(MIN_GROUPS, rows.group)
    is_wide = rows.hints.many_weak_features and not rows.hints.identified
    penalty = SELECTION_PENALTY_HIGH_DIM if is_wide else SELECTION_PENALTY
    for columns in selections[: selections.index(widest)]:
        pruned = expected(fitted(*columns).out_of_fold)
        change = rows.weighted((whole - pruned).square().sum(1))
        lost = rows.weighted(((target - pruned) ** 2 - (target - whole) ** 2).sum(1))
        lost += penalty * change
        least = (penalty - 1) * change.mean()
        standard_error = groups.sums(lost - lost.mean()).norm() / len(rows)
        if lost.mean().maximum(least) + standard_error <= allowed:
            return columns
    return widest


def _inferred_from(x: Tensor, columns: list[int]) -> Tensor:
    """Replace the other columns by their regression on these, which a refit could learn too."""
    if len(columns) == x.shape[1]:
        return x
    centre = x.mean(0)
    known = x[:, columns] - centre[columns]
    filled = centre + known @ ridge(known, x, penalty=1 + len(columns))
    filled[:, columns] = x[:, columns]
    return filled


def choose_learner(params: PredictorParams, task: str, given: Any = None) -> Learner | Stacking:
    """Check and build the learner. `given` takes the place of the one in predictor.learner."""
    name, options = params.learner, dict(params.options)
    if given is None and is_import_path(name):
        given = import_object(name)
    is_objective = isinstance(given, type) and issubclass(given, Objective)
    is_network = is_objective or (given is None and name in ("auto", "network"))
    objective = None
    if is_network:
        name, objective = "network", _objective(params.objective, given)
    elif params.objective not in ("auto", "erm"):
        raise InputError(f"The objective {params.objective} trains the network, and not {name}.")
    elif given is not None:
        return WrappedLearner(_estimator(given, options, name), task)

    known = [own.name for own in fields(_BUILT_IN[name])] if name in _BUILT_IN else _NETWORK_OPTIONS
    of_objective = objective.default_options if objective else {}
    options = {option: value for option, value in options.items() if option not in of_objective}
    if unknown := [option for option in options if option not in known]:
        what = f"option of the learner {name!r} named"
        raise unknown_name(what, unknown[0], [*of_objective, *known])
    if name in _BUILT_IN:
        return _BUILT_IN[name](**options)
    params = override(Params(predictor=params), {"predictor": options}).predictor
    return NetworkLearner(params, objective) if is_network else Stacking(params)


def _objective(name: str, given: Any) -> type[Objective] | None:
    kind = given or (import_object(name) if is_import_path(name) else OBJECTIVES.get(name))
    if kind is None:
        return None
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise InputError(f"The objective {name} is not a subclass of cmbrl.Objective.")
    if kind.forward is Objective.forward:
        raise InputError(f"The objective {kind.__name__} has no method forward.")
    return kind


def _estimator(given: Any, options: dict[str, Any], name: str) -> Any:
    """Make an estimator from its class, a function that returns one, or an instance."""
    from sklearn.base import clone

    try:
        if isinstance(given, type) or (callable(given) and not hasattr(given, "fit")):
            return given(**options)
        return clone(given).set_params(**options) if options else given
    except Exception as error:
        raise InputError(f"Cannot build the learner {name}: {one_line(error)}.") from None
