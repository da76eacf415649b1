"""Remove the nuisances that the user named, and then search for other shortcuts.

The search ranks the latents, tries remedies, and keeps the best one that the rule `accepts`.
docs/method.md states that rule, and docs/benchmarks.md its evidence.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from scipy import special

from cmbrl.params.schema import PredictorParams
from cmbrl.shortcuts.directions import remedies_for, remedy_across
from cmbrl.shortcuts.findings import (
    Finding,
    Suspect,
    direction_suspect,
    kept_findings,
    rank_suspects,
    reason_to_keep,
    removed_findings,
)
from cmbrl.shortcuts.nuisance import remove_nuisances
from cmbrl.shortcuts.remedy import Attempt, Fitter, Remedy
from cmbrl.shortcuts.slopes import TINY, Slopes
from cmbrl.utils.nuisance import Nuisance

ROUNDS = 3
CONTRAST = 5
"""The remainder must be this many times steadier than the suspects."""
MAX_INSTABILITY = 0.04
"""The most that is allowed of the remainder, since a weak suspect's instability can be near 1."""
MIN_EVIDENCE = 35
"""The geometric mean of two chi-squared statistics. It is far above a usual level, because both
read a quick model, which misfits where a curved effect meets a shifted mean."""
TRANSFER_GAIN = 2
"""Without that evidence, a removal must divide the worst left-out domain's error by this."""


@dataclass(frozen=True)
class Removal:
    """All that is taken out before Phase III."""

    plain: Attempt
    """With nothing taken out."""
    start: Attempt
    """Without the nuisances. The search starts from it."""
    result: Attempt
    """The same as `start` if the search takes out nothing."""
    findings: list[Finding]
    p_value: float | None
    """That the unsteadiest latents are causes or steady effects of the label, if it searched."""

    @property
    def remedy(self) -> Remedy:
        start, result = self.start, self.result
        return start.remedy if result is start else start.remedy + result.remedy


def remove_shortcuts(fitter: Fitter, nuisances: list[Nuisance], params: PredictorParams) -> Removal:
    """Remove the nuisances, and then what the search finds in the rest."""
    plain = start = fitter.attempt(Remedy())
    named: list[Finding] = []
    if nuisances:
        start, named = remove_nuisances(nuisances, plain, fitter)
        fitter = fitter.after(start)
    if not params.correction:
        return Removal(plain, start, start, named, None)
    result, found, p_value = _search(start, fitter, params)
    return Removal(plain, start, result, named + found, p_value)


def _search(
    plain: Attempt, fitter: Fitter, params: PredictorParams
) -> tuple[Attempt, list[Finding], float]:
    """Find what to remove. Of the accepted removals, a steady and accurate one wins.

    Removals are proposed a few at a time, so that the search can stop before it fits the next.
    """
    if len(plain.domains.pools) < 2 or not plain.reads:
        return plain, [], 1.0
    ranked = rank_suspects(plain, set(fitter.available))
    proposals = chain(
        _leaving_out(ranked, plain, fitter, params), _across_latents(ranked, plain, fitter, params)
    )
    accepted: list[Candidate] = []
    for candidates in proposals:
        accepted += [own for own in candidates if accepts(own, plain, fitter, params.column_level)]
        # Leaving out more than two of a VAE's latents loses much of their honest signal.
        cheap = [own for own in accepted if plain.rows.hints.removable or len(own.suspects) <= 2]
        if any(own.p_value >= params.check_level for own in cheap):
            break
    if not accepted:
        kept, p_value = _worth_listing(ranked, params)
        return plain, kept_findings(kept, len(ranked), plain), p_value

    def instability_over_signal(candidate: Candidate) -> float:
        error = candidate.attempt.error
        return candidate.instability * error / max(plain.constant_error - error, TINY)

    best = min(accepted, key=instability_over_signal)
    p_value = min(len(ranked) * min(suspect.p_value for suspect in best.suspects), 1)
    return best.attempt, removed_findings(best.suspects, len(ranked), plain, best.attempt), p_value


class Candidate:
    """A proposed removal: the suspects by the round that found them, and the fit without them.

    Its `instability` and `p_value` are those of the remainder. They test the contributions' slopes
    one by one, since unsteady ones can cancel. But a direction that was balanced by weights is
    still in each latent, and only the whole prediction is free of it.

    They test the prediction's calibration and scatter too. A steady cause looks unsteady if another
    cause's effect varies, which the calibration shows. So it does if the domains stretch all the
    causes, which the scatter shows.
    """

    def __init__(self, rounds: list[list[Suspect]], plain: Attempt, attempt: Attempt) -> None:
        self.rounds, self.suspects, self.attempt = rounds, list(chain(*rounds)), attempt
        whole = attempt.prediction[:, None]
        if attempt.remedy.axes:
            slopes = plain.domains.on_label(whole)
        else:
            slopes = attempt.domains.on_label(attempt.contributions[1])
        calibration = plain.domains.on_residual(whole, attempt.outputs)
        scatter = plain.domains.scatter(attempt.prediction)
        self.instability, self.p_value = remainder_instability(slopes, calibration, scatter)


def accepts(candidate: Candidate, plain: Attempt, fitter: Fitter, level: float) -> bool:
    """Decide on a removal: the rest must be steady, and the suspects must not be causes.

    Real effects differ between domains all the time, some domains are merely harder, and an
    unsteady column is often the best predictor. But then the other columns are unsteady too. A
    shortcut stands out against a remainder that is shown to be the same everywhere: the stable
    blanket of Pfister, Williams, Peters, Aebersold and Bühlmann (2021).
    """
    if not is_steadier(candidate.instability, candidate.suspects):
        return False
    if all(_are_unsteady_effects(suspects, level) for suspects in candidate.rounds):
        return True
    # A model that has learnt a rule for each domain leaves no trace of it in its residuals. But it
    # fails in a domain that it has not seen, as a model of causes does not.
    if TRANSFER_GAIN * candidate.attempt.error >= plain.constant_error:
        return False  # Left out, it would not gain that much even on predicting the base rate.
    left_out_error = fitter.worst_left_out_error
    return left_out_error(plain) > TRANSFER_GAIN * left_out_error(candidate.attempt)


def remainder_instability(on_label: Slopes, *others: Slopes) -> tuple[float, float]:
    """Give the share of some latents' association with the label that differs, and its p-value.

    It adds up their tests, and those of `others` that must not differ. The share is less two
    standard errors, but never below one, so a remainder that is too weak to tell is unstable.
    """
    heterogeneity = float(sum(test.heterogeneity().sum() for test in (on_label, *others)))
    degrees = int(sum(test.degrees().sum() for test in (on_label, *others)))
    p_value = float(special.chdtrc(max(degrees, 1), max(heterogeneity + degrees, 0)))
    standard_error = float(2 * on_label.degrees().sum()) ** 0.5
    differing = max(heterogeneity - 2 * (2 * degrees) ** 0.5, standard_error)
    strength = float(on_label.strength().sum())
    return differing / (differing + strength) if strength else 1.0, p_value


def is_steadier(remainder: float, suspects: list[Suspect]) -> bool:
    return remainder <= min(_instability(suspects) / CONTRAST, MAX_INSTABILITY)


def _instability(suspects: list[Suspect]) -> float:
    """Give the share of their association with the label that differs between domains."""
    heterogeneity = sum(suspect.heterogeneity for suspect in suspects)
    return heterogeneity / max(heterogeneity + sum(suspect.strength for suspect in suspects), 1)


def _combined_z(suspects: list[Suspect]) -> float:
    """Combine their residual tests by Stouffer's method, and take the stronger of the two kinds.

    Copies of one shortcut show in the marginal tests. One that the model can read only together
    with an honest column shows in the joint tests.
    """
    used = [suspect for suspect in suspects if suspect.marginal_z]
    marginal = sum(suspect.marginal_z for suspect in used)
    joint = sum(suspect.joint_z for suspect in used)
    return float(max(marginal, joint) / max(len(used), 1) ** 0.5)


def _are_unsteady_effects(suspects: list[Suspect], level: float) -> bool:
    """Whether p(z | y) differs, unlike a steady effect's, and p(y | z) too, unlike a cause's."""
    z = _combined_z(suspects)
    heterogeneity = max(suspect.heterogeneity for suspect in suspects)
    return bool(special.ndtr(-z) < level and z * max(heterogeneity, 0) ** 0.5 > MIN_EVIDENCE)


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
        suspects = list(chain(*rounds))
        latents = sorted(latent for suspect in suspects for latent in suspect.latents)
        others -= set(latents)
        if not rounds[-1]:
            return
        if others:
            # Spare a hopeless fit: the others' raw values must be steady, or twice as steady.
            raw_slopes = plain.domains.on_label(plain.rows.x[:, sorted(others), None])
            remainder, p_value = remainder_instability(raw_slopes)
            if p_value < params.check_level and _instability(suspects) < 2 * remainder:
                continue
        attempts = [fitter.attempt(own) for own in remedies_for(fitter.rows, latents, fitter.seed)]
        yield [Candidate(rounds, plain, attempt) for attempt in attempts]
        if attempts:
            ranked = rank_suspects(attempts[-1], others)


def _across_latents(
    ranked: list[Suspect], plain: Attempt, fitter: Fitter, params: PredictorParams
) -> Iterator[list[Candidate]]:
    """Look among all of a VAE's latents at once, for a shortcut that none of them holds alone.

    Wherever domains draw the classes differently, some direction shifts. One that a model leans on
    also follows the label on average, by more than it differs.
    """
    if fitter.rows.hints.removable:
        return
    is_unsteady = direction_suspect(plain.prediction, plain).p_value < params.check_level
    if not (is_unsteady or _unsteadiest(ranked, params)):
        return
    if found := remedy_across(fitter.rows, fitter.available, fitter.seed):
        remedy, position = found
        suspect = direction_suspect(position, plain)
        if suspect.heterogeneity <= suspect.strength:
            yield [Candidate([[suspect]], plain, fitter.attempt(remedy))]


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


def _worth_listing(ranked: list[Suspect], params: PredictorParams) -> tuple[list[Suspect], float]:
    """List the markers, and the unsteady columns whose own coefficient differs, with a p-value.

    In y = c(u) a + b + noise, b tells less of y wherever c is large, and so looks unsteady. But
    given a, its coefficient is 1 in every domain.
    """
    listed = [suspect for suspect in ranked if suspect.kind == "marker"]
    suspects = _unsteadiest([suspect for suspect in ranked if suspect.kind == "column"], params)
    p_value = 1.0
    if suspects:
        p_causes = float(special.ndtr(-_combined_z(suspects)))
        p_value = max(len(ranked) * suspects[0].p_value, p_causes)
    if p_value < params.check_level:
        # The test takes one Newton step, so a large difference leaves a trace in other columns.
        trace = max(suspect.joint_z for suspect in ranked) / CONTRAST**0.5
        least = max(trace, -special.ndtri(params.check_level))
        listed += [suspect for suspect in suspects if suspect.joint_z > least]
    return listed, p_value
