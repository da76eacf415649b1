"""A fit with something taken out, and the one rule for whether that cured a shortcut."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from cmbrl.learners.protocol import Fit, Learner, squared_error
from cmbrl.nn.folds import Folds
from cmbrl.rows import Rows
from cmbrl.runtime import CPU
from cmbrl.shortcuts.axes import Projection
from cmbrl.shortcuts.check import Check, chi2_tail, compare_slopes
from cmbrl.shortcuts.slopes import Domains, Slopes

REQUIRED_CUT = 5
FULL_CUT, CHANCE = 10, 0.01
"""What a cure leaves must also be within chance at this level, or else cut this much."""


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

    def leaves(self, before: "Outcome", cut: float, level: float) -> bool:
        """Whether the domains differ that many times less than before, or within chance."""
        if self.check is None or before.check is None:
            return True
        skill = min(self.check.skill / max(before.check.skill, 1e-12), 1)
        forward = (
            self.check.p_value >= level or self.check.excess <= skill * before.check.excess / cut
        )
        steadier = self.on_label.instability() <= before.on_label.instability() / cut
        return bool(forward and (steadier or self.on_label.p_values() >= level))

    def cures(self, before: "Outcome", level: float) -> bool:
        """Whether a shortcut is gone, and not merely the signal.

        A useless prediction is alike everywhere. So this one must be strong enough that the old
        differences would have shown, and show at most a fifth of them. Where some domains are
        merely harder, whatever remains differs as much as the whole did.
        """
        slopes, degrees = self.on_label, self.on_label.degrees().sum()
        old = before.on_label.instability() * slopes.strength()
        would_show = self.check is not None and chi2_tail(old + degrees, degrees) < level
        cut = slopes.excess() <= old / REQUIRED_CUT
        return bool(would_show and cut and self.leaves(before, FULL_CUT, CHANCE))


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
