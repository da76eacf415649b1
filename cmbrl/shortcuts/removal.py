"""Remove a shortcut from a table: leave out its columns, or take out the direction they share."""

from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from cmbrl.params.schema import PredictorParams
from cmbrl.shortcuts.attempts import FULL_CUT, LIKELY_HARM, Attempt, Fitter
from cmbrl.shortcuts.axes import Projection, shift_axes
from cmbrl.shortcuts.contributions import Contributions
from cmbrl.shortcuts.findings import Finding, Kind, format_cost
from cmbrl.shortcuts.markers import remove_markers
from cmbrl.shortcuts.suspects import (
    Suspect,
    effect_differs,
    harm,
    joint_instability,
    rank_suspects,
)
from cmbrl.utils.outputs import blanked

CIRCLES = (4, 16)
"""Suspects are tried together if their differences are within these factors of the largest."""
PROMISING_CUT = 2
"""A refit is worth its time if the other columns are this much steadier than the suspects."""
CLEARLY_CHEAPER = 0.95
GENERALISES_BETTER = 2 / 3
VERY_UNSTEADY = 0.1
EMPTY = 0.02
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
    available = set(fitter.available) - set(base.dropped)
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
    free_gain: tuple[list[Suspect], Attempt] | None = None
    """A projection that is no cure, but costs nothing. It is taken if no cure is found."""

    def run(self) -> Removal:
        first, keep = self._circle(CIRCLES[0]), set(self.fitter.rows.hints.keep)
        p_value, tried = effect_differs(*self._with_and_without(first), self.fitter.domains), 0
        for factor in CIRCLES:
            suspects = [s for s in self._circle(factor) if not keep.intersection(s.columns)]
            if len(suspects) > tried and (result := self._cure(suspects)):
                return Removal(result, self._removed(suspects, result), p_value)
            tried = len(suspects)
        if self.free_gain:
            return Removal(self.free_gain[1], self._removed(*self.free_gain), p_value)
        reads = set(self.base.reads)
        shown = [s for s in first if p_value < self.params.check_level and reads & set(s.columns)]
        return Removal(self.base, [self._kept(s) for s in shown[:LISTED]], p_value, self.refused)

    def _circle(self, factor: float) -> list[Suspect]:
        least, level = self.ranked[0].excess / factor, self.params.column_level
        return [s for s in self.ranked if s.excess >= least and s.p_value < level]

    def _with_and_without(self, suspects: list[Suspect]) -> tuple[Tensor, Tensor]:
        x = blanked(self.fitter.domains.rows.x, _columns(suspects))
        return self.base.fit.out_of_fold, self.fitter.held_out(self.base, x)

    def _cure(self, suspects: list[Suspect]) -> Attempt | None:
        """Prefer to leave the columns out, unless they hold real signal beside the shortcut."""
        columns, instability = _columns(suspects), joint_instability(suspects)
        others = [suspect for suspect in self.ranked if suspect.columns[0] not in columns]
        steadier = joint_instability(others) <= instability / PROMISING_CUT
        if not steadier and sum(suspect.excess for suspect in others) > suspects[0].excess / 2:
            return None
        before, level, domains = self.base.outcome, self.params.check_level, self.fitter.domains
        outputs = self._with_and_without(suspects)
        harmful = harm(*outputs, domains)

        def cures(attempt: Attempt, harmful: float) -> bool:
            return attempt.outcome.cures(before, instability, harmful, level) or (
                attempt.outcome.agrees(before) and self._better_on_left_out_domains(attempt)
            )

        without = None
        if harmful > LIKELY_HARM or self._fails_on_left_out_domains():
            self.refused = self.fitter.attempt(sorted([*self.base.dropped, *columns]))
            without = self.refused if cures(self.refused, harmful) else None
        elif effect_differs(*outputs, domains) >= level:
            return None
        cleaned = self._projected(columns)
        if cleaned is None:
            return without
        harmful = harm(outputs[0], cleaned.fit.out_of_fold, domains)
        if not cures(cleaned, harmful):
            if cleaned.outcome.more_stable_at_no_cost(before, level):
                self.free_gain = self.free_gain or (suspects, cleaned)
            return without
        cheaper = not without or cleaned.outcome.error < CLEARLY_CHEAPER * without.outcome.error
        return cleaned if cheaper else without

    def _projected(self, columns: list[int]) -> Attempt | None:
        """Take out one direction for each outcome, if that holds nearly all the differences.

        More would make any differences vanish. Indicators and columns with many empty cells are
        left out instead, since a model could read the direction back from them.
        """
        domains, rows = self.fitter.domains, self.fitter.domains.rows
        full = [column for column in columns if (rows.x[:, column] == 0).float().mean() < EMPTY]
        graded = [column for column in full if len(rows.x[:, column].unique()) > 2]
        if len(graded) < 2:
            return None
        axes = shift_axes(rows.with_columns(graded), self.fitter.seed)[:, : (rows.classes or 2) - 1]
        if not 0 < axes.shape[1] < len(graded):
            return None
        projection = Projection.along(axes, rows, graded)
        before, after = (domains.on_label(x[:, graded, None]) for x in (rows.x, projection(rows.x)))
        if after.excess().sum() > before.excess().sum() / FULL_CUT:
            return None
        return self.fitter.attempt(sorted({*self.base.dropped, *columns} - {*graded}), projection)

    @cached_property
    def _left_out_error(self) -> float | None:
        return self.fitter.left_out_error(self.base)

    def _better_on_left_out_domains(self, attempt: Attempt) -> bool:
        """Whether left-out domains do far better without the suspects.

        A shortcut that is another one in each domain may show in nothing else.
        """
        old = self._left_out_error
        new = None if old is None else self.fitter.left_out_error(attempt)
        return new is not None and old is not None and new < GENERALISES_BETTER * old

    def _fails_on_left_out_domains(self) -> bool:
        """Whether the model fails in a left-out domain, or works far better in some than others."""
        outcome, left_out_error = self.base.outcome, self._left_out_error
        if left_out_error is None:
            return False
        fails = outcome.error < GENERALISES_BETTER * left_out_error
        return fails or bool(outcome.on_label.instability() > VERY_UNSTEADY)

    def _adjusted(self, suspect: Suspect) -> float:
        return min(suspect.p_value * len(self.ranked), 1)

    def _removed(self, suspects: list[Suspect], result: Attempt) -> list[Finding]:
        cost = result.outcome.error / max(self.base.outcome.error, 1e-12) - 1
        parts: list[tuple[Kind, list[int], Suspect]] = []
        if result.projection is not None:
            parts.append(("direction", result.projection.columns, suspects[0]))
        for suspect in suspects:
            if dropped := [column for column in suspect.columns if column in result.dropped]:
                parts.append(("column", dropped, suspect))
        which = "it" if len(parts) == 1 else f"it and {len(parts) - 1} more"
        verb = "agree" if result.outcome.agrees(self.base.outcome) else "differ less"
        outcome = f" Without {which}, the domains {verb}, and {format_cost(cost)}."
        domains = self.fitter.domains
        return [
            Finding(kind, columns, self._adjusted(s), True, s.evidence(domains) + outcome, cost)
            for kind, columns, s in parts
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
