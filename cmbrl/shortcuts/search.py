"""Remove the nuisances that the user named, and then search for other shortcuts.

The search ranks the latents, tries remedies, and keeps the best one that the rule accepts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from scipy import special

from cmbrl.params.schema import PredictorParams
from cmbrl.shortcuts.attempts import Attempt, Fitter
from cmbrl.shortcuts.directions import remedies_for, remedy_across
from cmbrl.shortcuts.findings import Finding, kept_findings, removed_findings
from cmbrl.shortcuts.nuisance import remove_nuisances
from cmbrl.shortcuts.remedy import Remedy
from cmbrl.shortcuts.rule import CONTRAST, Candidate, Remainder, accepts, combined_z, instability
from cmbrl.shortcuts.slopes import TINY
from cmbrl.shortcuts.suspects import Suspect, direction_suspect, rank_suspects, reason_to_keep
from cmbrl.utils.nuisance import Nuisance

ROUNDS = 3


@dataclass(frozen=True)
class SearchResult:
    """The result of the search for shortcuts that the user did not name."""

    plain: Attempt
    result: Attempt
    """The same as `plain` if nothing is taken out."""
    p_value: float = 1.0
    """That the unsteadiest latents are causes or steady effects of the label."""
    findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class Removal:
    """All that is taken out before Phase III."""

    plain: Attempt
    """With nothing taken out."""
    result: Attempt
    remedy: Remedy
    findings: list[Finding]
    search: SearchResult | None


def remove_shortcuts(fitter: Fitter, nuisances: list[Nuisance], params: PredictorParams) -> Removal:
    """Remove the nuisances, and then what the search finds in the rest."""
    plain = start = fitter.attempt(Remedy())
    findings: list[Finding] = []
    if nuisances:
        start, findings = remove_nuisances(nuisances, plain, fitter)
        fitter = fitter.after(start)
    if not params.correction:
        return Removal(plain, start, start.remedy, findings, None)
    search = search_shortcuts(start, fitter, params)
    remedy = start.remedy if search.result is start else start.remedy + search.result.remedy
    return Removal(plain, search.result, remedy, findings + search.findings, search)


def search_shortcuts(plain: Attempt, fitter: Fitter, params: PredictorParams) -> SearchResult:
    """Find what to remove. Of the accepted removals, a steady and accurate one wins."""
    if len(plain.domains.pools) < 2 or not plain.reads:
        return SearchResult(plain, plain)
    ranked = rank_suspects(plain, set(fitter.available))
    accepted: list[Candidate] = []
    for candidates in _proposals(ranked, plain, fitter, params):
        accepted += [own for own in candidates if accepts(own, fitter, params.column_level)]
        if any(_ends_search(own, params.check_level) for own in accepted):
            break
    if not accepted:
        return _nothing_removed(ranked, plain, params)
    best = min(accepted, key=_instability_over_signal)
    p_value = min(len(ranked) * min(suspect.p_value for suspect in best.suspects), 1)
    findings = removed_findings(best.suspects, len(ranked), plain, best.attempt)
    return SearchResult(plain, best.attempt, p_value, findings)


def _instability_over_signal(candidate: Candidate) -> float:
    """Divide the remainder's instability by the signal-to-noise ratio of its predictions."""
    error = candidate.attempt.error
    explained = max(candidate.plain.constant_error - error, TINY)
    return candidate.remainder.instability * error / explained


def _ends_search(accepted: Candidate, level: float) -> bool:
    """Whether it leaves no significant differences, and no direction could be much cheaper.

    Leaving out more than two of a VAE's latents also loses much of their honest signal.
    """
    is_cheap = accepted.plain.rows.hints.removable or len(accepted.suspects) <= 2
    return is_cheap and accepted.remainder.p_value >= level


def _proposals(
    ranked: list[Suspect], plain: Attempt, fitter: Fitter, params: PredictorParams
) -> Iterator[list[Candidate]]:
    """Propose removals, a few at a time, so that the search can stop before it fits the next."""
    yield from _leaving_out(ranked, plain, fitter, params)
    if fitter.rows.hints.removable:
        return
    whole = direction_suspect(plain.prediction, plain)
    if whole.p_value < params.check_level or _unsteadiest(ranked, params):
        yield _across_latents(plain, fitter)


def _leaving_out(
    ranked: list[Suspect], plain: Attempt, fitter: Fitter, params: PredictorParams
) -> Iterator[list[Candidate]]:
    """Take out the unsteadiest latents, and then the next ones, which a model would turn to."""
    rounds: list[list[Suspect]] = []
    others = set(fitter.available)
    for _ in range(ROUNDS):
        removable = [
            suspect
            for suspect in ranked
            if others.intersection(suspect.latents) and not reason_to_keep(suspect, fitter.rows)
        ]
        rounds = [*rounds, _unsteadiest(removable, params)]
        suspects = [suspect for found in rounds for suspect in found]
        latents = sorted(latent for suspect in suspects for latent in suspect.latents)
        others -= set(latents)
        if not rounds[-1]:
            return
        if others and not _is_promising(suspects, sorted(others), plain, params.check_level):
            continue
        attempts = [fitter.attempt(own) for own in remedies_for(fitter.rows, latents, fitter.seed)]
        yield [Candidate(rounds, plain, attempt) for attempt in attempts]
        if attempts:
            ranked = rank_suspects(attempts[-1], others)


def _is_promising(suspects: list[Suspect], others: list[int], plain: Attempt, level: float) -> bool:
    """Spare a hopeless fit: the others' raw values must be steady, or twice as steady as these."""
    remainder = Remainder.of(plain.domains.on_label(plain.rows.x[:, others, None]))
    return remainder.p_value >= level or instability(suspects) >= 2 * remainder.instability


def _across_latents(plain: Attempt, fitter: Fitter) -> list[Candidate]:
    """Look among all of a VAE's latents at once, for a shortcut that none of them holds alone.

    Wherever domains draw the classes differently, some direction shifts. One that a model leans on
    also follows the label on average, by more than it differs.
    """
    found = remedy_across(fitter.rows, fitter.available, fitter.seed)
    if found is None:
        return []
    remedy, position = found
    suspect = direction_suspect(position, plain)
    if suspect.heterogeneity > suspect.strength:
        return []
    return [Candidate([[suspect]], plain, fitter.attempt(remedy))]


def _unsteadiest(ranked: list[Suspect], params: PredictorParams) -> list[Suspect]:
    """Take the first clear suspect, and those that are nearly as heterogeneous.

    Markers go first and alone, since they make other latents look unsteady.
    """
    clear = [suspect for suspect in ranked if suspect.p_value * len(ranked) < params.check_level]
    markers = [suspect for suspect in clear if suspect.kind == "marker"]
    if markers or not clear:
        return markers
    chosen = [clear[0]]
    for suspect in ranked:
        # A contribution can echo another latent's, so it counts only if the residual test agrees.
        agrees = special.ndtr(-suspect.marginal_z) < params.column_level
        heterogeneity = suspect.heterogeneity if agrees else suspect.own_heterogeneity
        is_close = CONTRAST * heterogeneity >= clear[0].heterogeneity
        if suspect is not clear[0] and is_close and suspect.p_value < params.column_level:
            chosen.append(suspect)
    return chosen


def _nothing_removed(
    ranked: list[Suspect], plain: Attempt, params: PredictorParams
) -> SearchResult:
    """List the markers, and the unsteady columns whose own coefficient differs.

    In y = c(u) a + b + noise, b tells less of y wherever c is large, and so looks unsteady. But
    given a, its coefficient is 1 in every domain.
    """
    listed = [suspect for suspect in ranked if suspect.kind == "marker"]
    suspects = _unsteadiest([suspect for suspect in ranked if suspect.kind == "column"], params)
    p_value = 1.0
    if suspects:
        p_causes = float(special.ndtr(-combined_z(suspects)))
        p_value = max(len(ranked) * suspects[0].p_value, p_causes)
    if p_value < params.check_level:
        # The test takes one Newton step, so a large difference leaves a trace in other columns.
        trace = max(suspect.joint_z for suspect in ranked) / CONTRAST**0.5
        least = max(trace, -special.ndtri(params.check_level))
        listed += [suspect for suspect in suspects if suspect.joint_z > least]
    return SearchResult(plain, plain, p_value, kept_findings(listed, len(ranked), plain))
