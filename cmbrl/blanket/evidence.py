"""What a test returns, and the rules that turn it into a decision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Evidence:
    estimate: float
    """I(y; z_i | C) in nats."""
    p_value: float | None = None
    effect: float | None = None
    """A second estimate in nats, which is far more precise where it is small."""


IndependenceTest = Callable[[int, frozenset[int]], Evidence]
"""Maps (i, C) to evidence. It must be a pure function, and safe to call from several threads."""


class Rule(Protocol):
    """Says whether evidence shows dependence. `size` counts the blanket with the tested latent."""

    @property
    def level(self) -> float: ...

    def screen(self, evidence: Sequence[Evidence]) -> list[bool]: ...

    def keeps(self, evidence: Evidence, size: int) -> bool: ...

    def adds(self, evidence: Evidence, size: int) -> bool: ...


@dataclass(frozen=True)
class Threshold:
    """The paper's rule: dependent unless the estimate is below alpha."""

    level: float

    def screen(self, evidence: Sequence[Evidence]) -> list[bool]:
        return [self.keeps(item, 1) for item in evidence]

    def keeps(self, evidence: Evidence, size: int) -> bool:
        return evidence.estimate >= self.level

    adds = keeps


@dataclass(frozen=True)
class FalseDiscoveryRate:
    """Benjamini and Hochberg: each of k members among N latents needs p <= level * k / N.

    Joining takes five times stronger evidence than staying, or a noisy test would make the search
    drop and add the same latents for ever.
    """

    level: float
    latents: int
    min_effect: float = 0.0
    """In nats. A smaller effect shows no dependence, however significant it is."""

    def screen(self, evidence: Sequence[Evidence]) -> list[bool]:
        ranked = enumerate(sorted(evidence, key=self._p_value), start=1)
        size = max((rank for rank, item in ranked if self.keeps(item, rank)), default=1)
        return [self.keeps(item, size) for item in evidence]

    def keeps(self, evidence: Evidence, size: int) -> bool:
        return self._p_value(evidence) <= self.level * size / self.latents

    def adds(self, evidence: Evidence, size: int) -> bool:
        return self._p_value(evidence) <= self.level * size / self.latents / 5

    def _p_value(self, evidence: Evidence) -> float:
        if evidence.p_value is None:
            raise TypeError("The false discovery rate needs a test that gives a p-value.")
        is_slight = evidence.effect is not None and evidence.effect < self.min_effect
        return 1.0 if is_slight else evidence.p_value
