"""The search for shortcuts: rank the latents, try remedies, and keep one that passes the rule."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from scipy import special

from cmbrl.params.schema import PredictorParams
from cmbrl.shortcuts.attempts import Attempt, Fitter
from cmbrl.shortcuts.candidates import remedies_for, remedy_across
from cmbrl.shortcuts.findings import Finding, kept_findings, removed_findings
from cmbrl.shortcuts.rule import CONTRAST, Remainder, are_unsteady, contrast, joint_harm
from cmbrl.shortcuts.suspects import (
    Suspect,
    instability,
    rank_suspects,
    reason_to_keep,
    suspect_at,
    with_own_harm,
)

ROUNDS, FEW_LATENTS = 3, 2
PROGRESS = 2
"""Something this many times steadier is worth another fit, or a costlier remedy."""


@dataclass(frozen=True)
class Search:
    plain: Attempt
    result: Attempt
    """The same as `plain` if nothing is taken out."""
    p_value: float = 1.0
    """That the unsteadiest latents are causes or steady effects of the label."""
    findings: list[Finding] = field(default_factory=list)


class _Candidate(NamedTuple):
    suspects: list[Suspect]
    attempt: Attempt
    remainder: Remainder

    @property
    def contrast(self) -> float:
        return contrast(self.suspects, self.remainder)

    def is_steadier_than(self, other: "_Candidate | None") -> bool:
        """Whether it passes the rule, and gains on the other by more than its error rises."""
        if other is None:
            return self.contrast >= CONTRAST
        cost = max(self.attempt.error / max(other.attempt.error, 1e-12), 1)
        return self.contrast >= PROGRESS * cost * other.contrast


def search_shortcuts(plain: Attempt, fitter: Fitter, params: PredictorParams) -> Search:
    if len(plain.domains.pools) < 2 or not plain.reads:
        return Search(plain, plain)
    return _Search(plain, fitter, params).run()


class _Search:
    def __init__(self, plain: Attempt, fitter: Fitter, params: PredictorParams) -> None:
        self.plain, self.fitter, self.params = plain, fitter, params
        self.ranked = rank_suspects(plain, set(fitter.available))

    def run(self) -> Search:
        plain, tested, best = self.plain, len(self.ranked), self._best()
        if best is not None:
            p_value = min(tested * min(suspect.p_value for suspect in best.suspects), 1)
            findings = removed_findings(best.suspects, tested, plain, best.attempt)
            return Search(plain, best.attempt, p_value, findings)
        suspects = self._unsteadiest([s for s in self.ranked if s.kind == "column"])
        p_cause = float(special.ndtr(-joint_harm(suspects, plain, [])))
        p_value = max(tested * suspects[0].p_value, p_cause) if suspects else 1.0
        listed = [suspect for suspect in self.ranked if suspect.kind == "marker"]
        if p_value < self.params.check_level:
            listed += with_own_harm(suspects, plain, self.params.check_level, CONTRAST)
        return Search(plain, plain, p_value, kept_findings(listed, tested, plain))

    def _best(self) -> _Candidate | None:
        """Stop at a remedy that leaves no more differences than chance gives.

        Leaving out many of a VAE's latents also loses their honest signal. So a direction across
        them is tried too, and preferred if it passes the rule with a lower error.
        """
        best, level = None, self.params.check_level
        for found in self._one_by_one():
            best = found if found.is_steadier_than(best) else best
            if best is found and found.remainder.p_value >= level:
                break
        many = best if best and len(best.suspects) > FEW_LATENTS else None
        if best and not many and best.remainder.p_value >= level:
            return best
        if (across := self._across_latents()) is None:
            return best
        is_cheaper = many and across.attempt.error < many.attempt.error
        return across if across.is_steadier_than(None if is_cheaper else best) else best

    def _unsteadiest(self, ranked: list[Suspect]) -> list[Suspect]:
        """Take the markers, which make other latents look unsteady, or else the first suspects.

        A contribution can echo another latent's, so it takes harm, or its own values, to join.
        """
        certain = [s for s in ranked if s.p_value * len(self.ranked) < self.params.check_level]
        if not certain or any(suspect.kind == "marker" for suspect in certain):
            return [suspect for suspect in certain if suspect.kind == "marker"]
        level, least = self.params.column_level, certain[0].excess / CONTRAST
        return [certain[0]] + [
            suspect
            for suspect in ranked
            if suspect is not certain[0]
            and suspect.p_value < level
            and (suspect.excess if special.ndtr(-suspect.harm) < level else suspect.own_excess)
            >= least
        ]

    def _one_by_one(self) -> Iterator[_Candidate]:
        """Take out the unsteadiest latents, and then those that the next fit turns to."""
        rows = self.fitter.rows
        before, ranked, suspects = self.plain, self.ranked, list[Suspect]()
        has_passed = False
        for _ in range(ROUNDS):
            more = self._unsteadiest([s for s in ranked if not reason_to_keep(s, rows)])
            suspects = suspects + more
            latents = sorted(latent for suspect in suspects for latent in suspect.latents)
            if not (more and self._is_promising(suspects, latents)):
                break
            attempts = [
                self.fitter.attempt(own) for own in remedies_for(rows, latents, self.fitter.seed)
            ]
            if not self._are_unsteady(more, before, attempts):
                # That test protects causes. A projection that costs nothing has lost none, and nor
                # has a removal that transfers better: clearly so, unless earlier suspects did harm.
                gain = PROGRESS if before is self.plain else 1
                attempts = [
                    own
                    for own in attempts
                    if (own.remedy.projection and own.error <= before.error)
                    or (not has_passed and self._transfers_better(own, gain))
                ]
            found = [self._judged(suspects, attempt) for attempt in attempts]
            yield from found
            if not any(_is_progress(suspects, own.remainder) for own in found):
                break
            before = attempts[-1]
            has_passed |= any(own.contrast >= CONTRAST for own in found)
            ranked = rank_suspects(before, set(self.fitter.available) - set(latents))

    def _across_latents(self) -> _Candidate | None:
        """Look among all of a VAE's latents at once, if anything is unsteady.

        Wherever domains draw the classes differently, some direction shifts. A shortcut that a
        model leans on also follows the label on average, by more than it differs.
        """
        fitter, plain = self.fitter, self.plain
        if fitter.rows.hints.removable:
            return None
        whole = suspect_at(plain.prediction, plain).p_value < self.params.check_level
        if not (whole or self._unsteadiest(self.ranked)):
            return None
        if found := remedy_across(fitter.rows, fitter.available, fitter.seed):
            suspect = suspect_at(found[1], plain)
            if suspect.excess > suspect.strength:
                return None
            attempt, suspects = fitter.attempt(found[0]), [suspect]
            if self._are_unsteady(suspects, plain, [attempt]):
                return self._judged(suspects, attempt)
        return None

    def _are_unsteady(self, suspects: list[Suspect], before: Attempt, after: list[Attempt]) -> bool:
        harmful = joint_harm(suspects, before, after)
        return are_unsteady(suspects, harmful, self.plain, self.params.column_level)

    def _transfers_better(self, attempt: Attempt, gain: float) -> bool:
        """Whether the plain fit's error is `gain` times this one's, in the worst left-out domain.

        A model that has learnt a rule for each domain shows no harm in its residuals. But it fails
        in a domain that it has not seen, as a model of causes does not.
        """
        if gain * attempt.error >= self.plain.constant_error:  # No calibrated model errs more.
            return False
        worst = self.fitter.worst_left_out_error
        return worst(self.plain) > gain * worst(attempt)

    def _is_promising(self, suspects: list[Suspect], latents: list[int]) -> bool:
        """Screen by the other latents' own values, which takes no fit."""
        others = sorted({*self.fitter.available} - {*latents})
        if not others:
            return True
        remainder = Remainder(self.plain.domains.each_on_label(self.plain.rows.x[:, others]))
        is_steady = remainder.p_value >= self.params.check_level
        return is_steady or _is_progress(suspects, remainder)

    def _judged(self, suspects: list[Suspect], attempt: Attempt) -> _Candidate:
        return _Candidate(suspects, attempt, Remainder.of_fit(attempt, self.plain))


def _is_progress(suspects: list[Suspect], remainder: Remainder) -> bool:
    return instability(suspects) >= PROGRESS * remainder.instability
