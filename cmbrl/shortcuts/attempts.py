"""A fit with something taken out, and the one rule for whether that cured a shortcut."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from cmbrl.learners.protocol import Fit, Learner, squared_error
from cmbrl.shortcuts.axes import Projection
from cmbrl.shortcuts.check import Check, chi2_tail, compare_slopes
from cmbrl.shortcuts.slopes import Domains, Slopes
from cmbrl.utils.folds import Folds
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU

REQUIRED_CUT = 5
FULL_CUT, CHANCE = 10, 0.005
PRECISE = 1_500
"""A slope with this strength is known to within 3%."""
LIKELY_HARM, CERTAIN_HARM = 1.5, 4.0
MOST_INSTABILITY = 0.2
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

    def gains_freely(self, before: "Outcome", level: float) -> bool:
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
        if_harder = min(instability, MOST_INSTABILITY) * slopes.strength()
        would_show = chi2_tail(if_harder + degrees, degrees) < level
        steady = slopes.excess() <= if_harder / REQUIRED_CUT
        precise = slopes.strength() > PRECISE and harm > LIKELY_HARM
        certain = self.steadier(before) and harm > CERTAIN_HARM
        return bool(would_show and steady and (precise or certain) and self.agrees(before))


@dataclass(frozen=True)
class Attempt:
    reads: list[int]
    """The latents that the fit reads."""
    fit: Fit
    outcome: Outcome
    dropped: list[int] = field(default_factory=list)
    projection: Projection | None = None


@dataclass(frozen=True)
class Fitter:
    """Fits one learner to the same rows and folds, with different things taken out."""

    rows: Rows
    learner: Learner
    selections: list[list[int]]
    folds: Folds
    seed: int

    @cached_property
    def domains(self) -> Domains:
        return Domains(self.rows.to(CPU))

    def attempt(self, dropped: list[int], projection: Projection | None = None) -> Attempt:
        rows = self.rows if projection is None else replace(self.rows, x=projection(self.rows.x))
        selections = [sorted({*columns} - {*dropped}) for columns in self.selections]
        reads, fit = self.learner.fit_selection(rows, selections, self.folds, self.seed)
        return Attempt(reads, fit, Outcome.of(fit.out_of_fold, self.domains), dropped, projection)

    def held_out(self, attempt: Attempt, x: Tensor) -> Tensor:
        """Predict from changed training rows, each by the model that did not see it."""
        x, parts = x[:, attempt.reads], enumerate(self.folds.held_out)
        outputs = [attempt.fit.ensemble.outputs(x[part.cpu()], fold) for fold, part in parts]
        return self.folds.in_row_order(outputs).cpu()
