"""Remove a shortcut from a table: leave out its columns, or take out the direction they share."""

from dataclasses import dataclass, field

from torch import Tensor

from cmbrl.params.schema import PredictorParams
from cmbrl.shortcuts.attempts import REQUIRED_CUT, Attempt, Fitter, Outcome
from cmbrl.shortcuts.axes import Projection, shift_axes
from cmbrl.shortcuts.contributions import Contributions, blanked
from cmbrl.shortcuts.findings import Finding, spelt_cost
from cmbrl.shortcuts.markers import remove_markers
from cmbrl.shortcuts.suspects import Suspect, effect_differs, rank_suspects

CIRCLES = (4, 16)
"""Suspects are tried together if their differences are within these factors of the largest."""
PROMISING_CUT = 2
"""A refit is made if the model as it is, with the suspects blanked, differs this much less."""
CLEARLY_CHEAPER = 0.95
GENERALISES_BETTER = 2 / 3
VERY_UNSTEADY = 0.1
LISTED = 10


@dataclass(frozen=True)
class Removal:
    result: Attempt
    findings: list[Finding] = field(default_factory=list)
    p_value: float = 1.0
    """That the effect of the unsteadiest columns is the same in all domains."""
    refused: Attempt | None = None


def remove_shortcuts(plain: Attempt, fitter: Fitter, params: PredictorParams) -> Removal:
    """Deal with markers of the domain, and then with columns whose link with the label shifts."""
    contributions = Contributions.of(plain, fitter)
    base, markers = remove_markers(plain, contributions, fitter, params.column_level)
    if not base.reads:
        return Removal(base, markers)
    if base is not plain:
        contributions = Contributions.of(base, fitter)
    available = set(fitter.selections[-1]) - set(base.dropped)
    ranked = rank_suspects(contributions, fitter.domains, available)
    if min(suspect.p_value for suspect in ranked) * len(ranked) >= params.check_level:
        return Removal(base, markers)
    found = _Search(base, fitter, params, ranked).run()
    named = [finding.latents for finding in found.findings]
    markers = [marker for marker in markers if marker.latents not in named]
    return Removal(found.result, markers + found.findings, found.p_value, found.refused)


@dataclass
class _Search:
    base: Attempt
    fitter: Fitter
    params: PredictorParams
    ranked: list[Suspect]
    refused: Attempt | None = None

    def run(self) -> Removal:
        first, keep = self._circle(CIRCLES[0]), set(self.fitter.rows.hints.keep)
        p_value, previous = self._effect_p_value(first), []
        for factor in CIRCLES:
            suspects = [s for s in self._circle(factor) if not keep.intersection(s.columns)]
            if len(suspects) > len(previous) and (result := self._cure(suspects)):
                return Removal(result, self._removed(suspects, result), p_value)
            previous = suspects
        reads = set(self.base.reads)
        shown = [s for s in first if p_value < self.params.check_level and reads & set(s.columns)]
        return Removal(self.base, [self._kept(s) for s in shown[:LISTED]], p_value, self.refused)

    def _circle(self, factor: float) -> list[Suspect]:
        least, level = self.ranked[0].excess / factor, self.params.column_level
        return [s for s in self.ranked if s.excess >= least and s.p_value < level]

    def _effect_p_value(self, suspects: list[Suspect]) -> float:
        x = blanked(self.fitter.domains.rows.x, _columns(suspects))
        output, without = self.base.fit.out_of_fold.cpu(), self.fitter.held_out(self.base, x)
        return effect_differs(output, without, self.fitter.domains)

    def _cure(self, suspects: list[Suspect]) -> Attempt | None:
        """Prefer to leave the columns out, unless they hold real signal beside the shortcut."""
        x, columns = self.fitter.domains.rows.x, _columns(suspects)
        harmful = self._effect_p_value(suspects) < self.params.check_level
        dropped = sorted([*self.base.dropped, *columns])
        without = self._tried(blanked(x, columns), dropped, None, harmful)
        projection = self._projection(columns) if harmful else None
        if projection is None:
            return without
        cleaned = self._tried(projection(x), self.base.dropped, projection, harmful)
        if without and cleaned:
            cheaper = cleaned.outcome.error < CLEARLY_CHEAPER * without.outcome.error
            return cleaned if cheaper else without
        return without or cleaned

    def _projection(self, columns: list[int]) -> Projection | None:
        """Find the direction that shifts. A model could undo its removal from indicators."""
        rows = self.fitter.domains.rows
        graded = [column for column in columns if len(rows.x[:, column].unique()) > 2]
        if len(graded) < 2:
            return None
        # As many axes as there are domains would make any differences vanish.
        axes = shift_axes(rows.with_columns(graded), self.fitter.seed)[:, : (rows.classes or 2) - 1]
        return Projection.along(axes, rows, graded) if 0 < axes.shape[1] < len(graded) else None

    def _tried(
        self, x: Tensor, dropped: list[int], projection: Projection | None, harmful: bool
    ) -> Attempt | None:
        """Refit if that looks promising, and return the result if it is a cure.

        A shortcut that differs in each domain can leave the label's relation to the inputs
        invariant. It shows only in that a left-out domain does far better without it.
        """
        before, level = self.base.outcome, self.params.check_level
        left_out_error = self.base.fit.left_out_error
        if not (harmful or self._travels_badly()):
            return None
        guess = Outcome.of(self.fitter.held_out(self.base, x), self.fitter.domains)
        if not guess.leaves(before, PROMISING_CUT, level):
            return None
        attempt = self.fitter.attempt(dropped, projection)
        if harmful and attempt.outcome.cures(before, level):
            return attempt
        errors = attempt.fit.left_out_error, left_out_error
        better = errors[0] is not None and errors[1] and errors[0] < GENERALISES_BETTER * errors[1]
        if better and attempt.outcome.leaves(before, REQUIRED_CUT, level):
            return attempt
        self.refused = attempt
        return None

    def _travels_badly(self) -> bool:
        """Whether the model fails in a left-out domain, or works far better in some than others."""
        outcome, left_out_error = self.base.outcome, self.base.fit.left_out_error
        if left_out_error is None:
            return False
        fails = outcome.error < GENERALISES_BETTER * left_out_error
        return fails or bool(outcome.on_label.instability() > VERY_UNSTEADY)

    def _adjusted(self, suspect: Suspect) -> float:
        return min(suspect.p_value * len(self.ranked), 1)

    def _removed(self, suspects: list[Suspect], result: Attempt) -> list[Finding]:
        cost, domains = (
            result.outcome.error / max(self.base.outcome.error, 1e-12) - 1,
            self.fitter.domains,
        )
        outcome = f"the domains agree, and {spelt_cost(cost)}."
        if result.projection is not None:
            evidence = f"{suspects[0].evidence(domains)} With that direction taken out, {outcome}"
            columns = result.projection.columns
            return [
                Finding("direction", columns, self._adjusted(suspects[0]), True, evidence, cost)
            ]
        which = "it" if len(suspects) == 1 else f"these {len(suspects)} columns"
        return [
            Finding(
                "column",
                s.columns,
                self._adjusted(s),
                True,
                f"{s.evidence(domains)} Without {which}, {outcome}",
                cost,
            )
            for s in suspects
        ]

    def _kept(self, suspect: Suspect) -> Finding:
        asked = set(suspect.columns) & set(self.fitter.rows.hints.keep)
        reason = (
            "as asked" if asked else "since leaving it out was not shown to make the domains agree"
        )
        evidence = f"{suspect.evidence(self.fitter.domains)} It was kept, {reason}."
        return Finding("column", suspect.columns, self._adjusted(suspect), False, evidence)


def _columns(suspects: list[Suspect]) -> list[int]:
    return sorted(column for suspect in suspects for column in suspect.columns)
