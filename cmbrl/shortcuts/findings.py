"""What the search for shortcuts found, as the model stores it."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["column", "direction", "marker"]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    latents: list[int]
    """Those of one of the user's columns, or those that a direction runs across."""
    p_value: float | None
    removed: bool
    evidence: str
    cost: float | None = None
    """The share by which the removal raised the held-out error in the training domains."""


def format_cost(cost: float) -> str:
    way = "higher" if cost >= 0 else "lower"
    return f"the error in the training domains is {abs(cost):.0%} {way}"
