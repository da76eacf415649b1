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
CERTAIN = 1e-4
"""A latent with a smaller p-value does not differ by chance, even among a few dozen."""
MAX_INSTABILITY = 0.2
"""A weak latent's instability can be near 1, and any remainder would look steady beside it."""
MIN_EVIDENCE = 40
"""The geometric mean of the two tests' chi-squared statistics. Both read a quick model, whose
misfit can pass a usual level, above all where a curved effect meets a shifted mean. For a VAE's
latents that model has a network, which fits curves, and half as much will do."""


class Remainder(NamedTuple):
    """How much some latents' links with the label differ between domains, all taken together."""

    slopes: Slopes
    """On the label."""
    others: tuple[Slopes, ...] = ()
    """Further figures that must not differ."""

    @classmethod
    def of_fit(cls, attempt: Attempt, plain: Attempt) -> Self:
        """Test how each contribution follows the label, and how the label follows the prediction.

        Unsteady contributions can cancel, so the whole would not do. But a shortcut that lies
        across the latents stays in each of them, and then only the whole can be free of it.

        The prediction's scatter counts too. Domains that stretch these latents could do the same
        to the suspects, whose slopes would then differ for no fault of theirs.
        """
        whole, domains = attempt.prediction[:, None], plain.domains
        others = domains.on_residual(whole, attempt.outputs), domains.spread(attempt.prediction)
        if attempt.remedy.axes:
            return cls(domains.on_label(whole), others)
        return cls(attempt.domains.on_label(attempt.contributions[1]), others)

    def _totals(self) -> tuple[float, float]:
        every = self.slopes, *self.others
        return sum(float(s.excess().sum()) for s in every), sum(s.degrees().sum() for s in every)

    @property
    def p_value(self) -> float:
        excess, degrees = self._totals()
        return float(chi2_tail(excess + degrees, max(int(degrees), 1)))

    @property
    def instability(self) -> float:
        """Give the share that differs, less two standard errors.

        It is never put below what chance gives, so a remainder too weak to tell cannot pass.
        """
        (excess, degrees), strength = self._totals(), self.slopes.strength().sum()
        bound = max(excess - 2 * (2 * degrees) ** 0.5, (2 * self.slopes.degrees().sum()) ** 0.5)
        return float(bound / (bound + strength)) if strength else 1.0


def joint_harm(suspects: list[Suspect], before: Attempt, after: list[Attempt]) -> float:
    """Test that p(y | z) is the same in all domains, as for causes, in standard errors.

    Suspects that offset each other show their harm one by one. Those that work together show it
    in what the fits without them lose.
    """
    harms = [suspect.harm for suspect in suspects if suspect.harm]
    lost = [harm((before.prediction - own.prediction)[:, None], before)[0] for own in after]
    return float(max([sum(harms) / max(len(harms), 1) ** 0.5, *lost]))


def are_unsteady(suspects: list[Suspect], harmful: float, plain: Attempt, level: float) -> bool:
    """Whether both p(z | y), which an effect keeps, and p(y | z), which a cause keeps, differ."""
    evidence = harmful * max(sum(suspect.excess for suspect in suspects), 0) ** 0.5
    least = MIN_EVIDENCE if plain.rows.hints.removable else MIN_EVIDENCE / 2
    return bool(special.ndtr(-harmful) < level and evidence > least)


def contrast(suspects: list[Suspect], remainder: Remainder) -> float:
    """Say how many times steadier than the suspects the remainder is shown to be.

    It is 0 if they are only the first of many latents that differ about as much.
    """
    left = remainder.slopes.excess()[remainder.slopes.p_values() < CERTAIN]
    if max(suspect.excess for suspect in suspects) < CONTRAST * left.max(initial=0):
        return 0.0
    return min(instability(suspects), MAX_INSTABILITY) / max(remainder.instability, 1e-12)
