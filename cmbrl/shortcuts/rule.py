"""The rule that accepts a removal. docs/method.md states it, and docs/defaults.md its evidence.

Real effects differ between domains all the time, some domains are merely harder, and an unsteady
column is often the best predictor. But then the other columns are unsteady too. A shortcut stands
out against a remainder that is shown to be the same everywhere: the stable blanket of Pfister,
Williams, Peters, Aebersold and Bühlmann (2021).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from scipy import special

from cmbrl.shortcuts.attempts import Attempt, Fitter
from cmbrl.shortcuts.slopes import Slopes
from cmbrl.shortcuts.suspects import Suspect

CONTRAST = 5
"""The remainder must be this many times steadier than the suspects."""
MAX_INSTABILITY = 0.04
"""The most that is allowed of the remainder, since a weak suspect's instability can be near 1."""
MIN_EVIDENCE = 35
"""The geometric mean of two chi-squared statistics. It is far above a usual level, because both
read a quick model, which misfits where a curved effect meets a shifted mean."""
TRANSFER_GAIN = 2
"""Without that evidence, a removal must divide the worst left-out domain's error by this."""


class Remainder(NamedTuple):
    """How much the slopes of some latents on the label differ between domains, taken together."""

    heterogeneity: float
    degrees: int
    strength: float
    standard_error: float
    """Of the slopes' heterogeneity, if they are equal."""

    @classmethod
    def of(cls, on_label: Slopes, *others: Slopes) -> Self:
        """Add up the latents' tests, and those of other slopes that must not differ."""
        tests = [on_label, *others]
        return cls(
            heterogeneity=float(sum(test.heterogeneity().sum() for test in tests)),
            degrees=int(sum(test.degrees().sum() for test in tests)),
            strength=float(on_label.strength().sum()),
            standard_error=float(2 * on_label.degrees().sum()) ** 0.5,
        )

    @property
    def p_value(self) -> float:
        statistic = max(self.heterogeneity + self.degrees, 0)
        return float(special.chdtrc(max(self.degrees, 1), statistic))

    @property
    def instability(self) -> float:
        """The share of the association with the label that differs, less two standard errors.

        It is never below one standard error, so a remainder that is too weak to tell is unstable.
        """
        differing = max(self.heterogeneity - 2 * (2 * self.degrees) ** 0.5, self.standard_error)
        return differing / (differing + self.strength) if self.strength else 1.0

    def is_steadier_than(self, suspects: list[Suspect]) -> bool:
        return self.instability <= min(instability(suspects) / CONTRAST, MAX_INSTABILITY)


@dataclass(frozen=True)
class Candidate:
    """A removal that the search proposes."""

    rounds: list[list[Suspect]]
    """The suspects, by the round that found them."""
    plain: Attempt
    attempt: Attempt
    """The fit without them."""

    @property
    def suspects(self) -> list[Suspect]:
        return [suspect for found in self.rounds for suspect in found]

    @cached_property
    def remainder(self) -> Remainder:
        """Test the contributions' slopes, and the prediction's calibration and scatter.

        Unsteady contributions can cancel, so they are tested one by one. But a direction that was
        balanced by weights is still in each latent, and only the whole prediction is free of it.

        A steady cause looks unsteady if another cause's effect varies, which the calibration shows.
        So it does if the domains stretch all the causes, which the scatter shows.
        """
        attempt, domains = self.attempt, self.plain.domains
        whole = attempt.prediction[:, None]
        others = domains.on_residual(whole, attempt.outputs), domains.scatter(attempt.prediction)
        if attempt.remedy.axes:
            return Remainder.of(domains.on_label(whole), *others)
        return Remainder.of(attempt.domains.on_label(attempt.contributions[1]), *others)


def accepts(candidate: Candidate, fitter: Fitter, level: float) -> bool:
    """Decide on a removal: the rest must be steady, and the suspects must not be causes."""
    if not candidate.remainder.is_steadier_than(candidate.suspects):
        return False
    if all(_are_unsteady_effects(suspects, level) for suspects in candidate.rounds):
        return True
    # A model that has learnt a rule for each domain leaves no trace of it in its residuals. But it
    # fails in a domain that it has not seen, as a model of causes does not.
    if TRANSFER_GAIN * candidate.attempt.error >= candidate.plain.constant_error:
        return False  # Left out, it would not gain that much even on predicting the base rate.
    left_out_error = fitter.worst_left_out_error
    return left_out_error(candidate.plain) > TRANSFER_GAIN * left_out_error(candidate.attempt)


def instability(suspects: list[Suspect]) -> float:
    """Give the share of their association with the label that differs between domains."""
    heterogeneity = sum(suspect.heterogeneity for suspect in suspects)
    return heterogeneity / max(heterogeneity + sum(suspect.strength for suspect in suspects), 1)


def combined_z(suspects: list[Suspect]) -> float:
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
    z = combined_z(suspects)
    heterogeneity = max(suspect.heterogeneity for suspect in suspects)
    return bool(special.ndtr(-z) < level and z * max(heterogeneity, 0) ** 0.5 > MIN_EVIDENCE)
