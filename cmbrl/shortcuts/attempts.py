"""A quick fit with something taken out, and the rule for whether that cured a shortcut."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from cmbrl.learners.cross_validation import CrossValidated, out_of_fold
from cmbrl.learners.protocol import squared_error
from cmbrl.shortcuts.axes import Projection
from cmbrl.shortcuts.check import Check, chi2_tail, compare_slopes
from cmbrl.shortcuts.slopes import Domains, Slopes
from cmbrl.utils.folds import Folds, domain_folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU

MIN_DOMAINS, DOMAIN_FOLDS = 3, 4
REQUIRED_CUT = 5
FULL_CUT, CHANCE = 10, 0.005
PRECISE = 1_500
"""A slope with this strength is known to within 3%."""
LIKELY_HARM, CERTAIN_HARM = 1.5, 4.0
MAX_INSTABILITY = 0.2
"""A weak column's instability can be huge, and any remainder would look steady beside it."""


@dataclass(frozen=True)
class Outcome:
    """How some held-out outputs do in the training domains."""

    check: Check | None
    """How the label follows them."""
    on_label: Slopes
    """How they follow the label."""
    error: float

    @classmethod
    def of(cls, output: Tensor, domains: Domains) -> "Outcome":
        rows, output = domains.rows, output.detach().cpu()
        slopes = domains.on_label(domains.by_outcome(output)[:, None])
        return cls(compare_slopes(output, rows), slopes, squared_error(output, rows))

    def agrees(self, before: "Outcome") -> bool:
        """Whether the domains differ no more than by chance, or far less than before."""
        if self.check is None or before.check is None:
            return False
        # The check's statistic falls in step with the skill, cure or no cure.
        allowed = before.check.excess * min(self.check.skill / max(before.check.skill, 1e-12), 1)
        follows = self.check.p_value >= CHANCE or self.check.excess <= allowed / FULL_CUT
        steadier = self.on_label.instability() <= before.on_label.instability() / FULL_CUT
        return follows and bool(steadier or self.on_label.p_values() >= CHANCE)

    def steadier(self, before: "Outcome") -> bool:
        return bool(0 < before.on_label.instability() > 2 * self.on_label.instability())

    def more_stable_at_no_cost(self, before: "Outcome", level: float) -> bool:
        """Whether an unsteady prediction became far steadier, and no worse in training."""
        unsteady = before.on_label.p_values() < level
        return bool(unsteady and self.steadier(before) and self.error <= before.error)

    def cures(self, before: "Outcome", instability: float, harm: float, level: float) -> bool:
        """Whether what was taken out, with that instability and harm, was a shortcut.

        Where some domains are merely harder, what remains is as unsteady as what was taken out.
        So it must be strong enough that this would have shown, and show at most a fifth of it.
        Unless its slope is known very well, the harm must be certain and the whole be steadier.
        """
        slopes, degrees = self.on_label, self.on_label.degrees().sum()
        if_harder = min(instability, MAX_INSTABILITY) * slopes.strength()
        would_show = chi2_tail(if_harder + degrees, degrees) < level
        steady = slopes.excess() <= if_harder / REQUIRED_CUT
        precise = slopes.strength() > PRECISE and harm > LIKELY_HARM
        certain = self.steadier(before) and harm > CERTAIN_HARM
        return bool(would_show and steady and (precise or certain) and self.agrees(before))


@dataclass(frozen=True)
class Attempt:
    reads: list[int]
    """The latents that the fit reads."""
    fit: CrossValidated
    outcome: Outcome
    dropped: list[int] = field(default_factory=list)
    projection: Projection | None = None


@dataclass(frozen=True)
class Fitter:
    """Fits one learner to the same rows and folds, with different things taken out."""

    rows: Rows
    cross_validate: Callable[[Rows, Folds], CrossValidated]
    reads: list[int]
    """The latents that a fit reads if nothing is taken out."""
    available: list[int]
    """Those that the final model could read."""
    folds: Folds
    seed: int
    takes_offset: bool
    leaves_domains_out: bool
    """Whether fits are quick enough to be repeated on left-out domains."""

    @cached_property
    def domains(self) -> Domains:
        return Domains(self.rows.to(CPU))

    def attempt(self, dropped: list[int], projection: Projection | None = None) -> Attempt:
        reads = sorted({*self.reads} - {*dropped})
        fit = self.cross_validate(self._inputs(reads, projection), self.folds)
        return Attempt(reads, fit, Outcome.of(fit.out_of_fold, self.domains), dropped, projection)

    def left_out_error(self, attempt: Attempt) -> float | None:
        """Fit again with whole domains left out, and give the error on those."""
        folds = domain_folds(self.rows, DOMAIN_FOLDS, self.seed)
        if folds is None or not self.leaves_domains_out or len(self.domains.pools) < MIN_DOMAINS:
            return None
        fit = self.cross_validate(self._inputs(attempt.reads, attempt.projection), folds)
        return squared_error(fit.out_of_fold, self.domains.rows)

    def _inputs(self, reads: list[int], projection: Projection | None) -> Rows:
        rows = self.rows if projection is None else self.rows.with_x(projection(self.rows.x))
        return rows.with_columns(reads)

    def held_out(self, attempt: Attempt, x: Tensor) -> Tensor:
        """Predict from changed training rows, each by the model that did not see it."""
        rows = self.domains.rows.with_x(x[:, attempt.reads])
        return out_of_fold(attempt.fit.ensemble, rows, self.folds)
