"""The one rule that accepts a removal: the suspects are unsteady, and what remains is steady.

Real effects differ between domains all the time, some domains are merely harder, and an unsteady
column is often the best predictor. But then the others are unsteady too. A shortcut stands out
against a remainder that is shown to be the same everywhere: the stable blanket of Pfister,
Williams, Peters, Aebersold and Bühlmann (2021).
"""

from typing import NamedTuple, Self

from scipy import special

from cmbrl.shortcuts.attempts import Attempt
from cmbrl.shortcuts.check import chi2_tail
from cmbrl.shortcuts.slopes import Slopes
from cmbrl.shortcuts.suspects import Suspect, harm, instability

CONTRAST = 5
"""What remains must be shown to be this many times steadier than the suspects."""
MIN_EVIDENCE = 40
"""The geometric mean of the two tests' chi-squared statistics. Both read a quick model, whose
misfit can pass a usual level, above all where a curved effect meets a shifted mean."""


class Remainder(NamedTuple):
    """How much some latents' links with the label differ between domains, all taken together."""

    excess: float
    degrees: float
    strength: float

    @classmethod
    def of(cls, slopes: Slopes) -> Self:
        return cls(*(float(v.sum()) for v in (slopes.excess(), slopes.degrees(), slopes.strength())))

    @classmethod
    def of_fit(cls, attempt: Attempt) -> Self:
        """Test how each contribution follows the label, and how the label follows the prediction.

        The prediction's scatter counts too. Domains that stretch these latents could do the same
        to the suspects, whose slopes would then differ for no fault of theirs.
        """
        domains, prediction = attempt.domains, attempt.prediction
        each = cls.of(domains.on_label(attempt.contributions[1]))
        whole = cls.of(domains.on_residual(prediction[:, None], attempt.fit.out_of_fold))
        excess, degrees, _ = map(sum, zip(each, whole, cls.of(domains.spread(prediction)), strict=True))
        return cls(excess, degrees, each.strength)

    @property
    def p_value(self) -> float:
        return float(chi2_tail(self.excess + self.degrees, max(int(self.degrees), 1)))

    @property
    def instability(self) -> float:
        """It is never put below what chance gives, so a remainder too weak to tell cannot pass."""
        chance = (2 * self.degrees) ** 0.5
        bound = max(self.excess - chance, chance)
        return bound / (bound + self.strength) if self.strength else 1.0


def joint_harm(suspects: list[Suspect], before: Attempt, after: list[Attempt]) -> float:
    """Test that p(y | z) is the same in all domains, as for causes, in standard errors.

    Suspects that offset each other show their harm one by one. Those that work together show it
    in what the fits without them lose.
    """
    harms = [suspect.harm for suspect in suspects if suspect.harm]
    lost = [harm((before.prediction - own.prediction)[:, None], before)[0] for own in after]
    return float(max([sum(harms) / max(len(harms), 1) ** 0.5, *lost]))


def are_unsteady(suspects: list[Suspect], harmful: float, level: float) -> bool:
    """Whether they keep neither p(z | y), as a steady effect does, nor p(y | z), as a cause does."""
    evidence = harmful * max(sum(suspect.excess for suspect in suspects), 0) ** 0.5
    return bool(special.ndtr(-harmful) < level and evidence > MIN_EVIDENCE)


def contrast(suspects: list[Suspect], remainder: Remainder) -> float:
    """Say how many times steadier than the suspects the remainder is shown to be."""
    return instability(suspects) / max(remainder.instability, 1e-12)
