"""What an independence test returns, the rules that decide on it, and a user's own test."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cmbrl.errors import InputError
from cmbrl.utils.groups import MIN_GROUPS, Groups
from cmbrl.utils.plugins import import_object, one_line
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import CPU


@dataclass(frozen=True)
class Evidence:
    """The result of testing whether y and latent z_i are independent given the latents C."""

    estimate: float
    """I(y; z_i | C) in nats."""
    p_value: float | None = None
    effect: float | None = None
    """A second estimate in nats, which is far more precise where it is small."""


IndependenceTest = Callable[[int, frozenset[int]], Evidence]
"""Maps (i, C) to evidence. It must be a pure function, and safe to call from several threads."""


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
    """The Benjamini-Hochberg rule: each of k members among N latents needs p <= level * k / N.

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


Rule = Threshold | FalseDiscoveryRate
"""Decides whether evidence shows dependence.

`screen` judges all the tests of the fast search together. `keeps` judges a member of the blanket,
and `adds` a latent outside it. Their `size` is that of the blanket with the tested latent.
"""


def one_row_per_group(rows: Rows) -> Rows:
    """Take independent rows, for a test that knows nothing of groups."""
    index = Groups.at_least(MIN_GROUPS, rows.group).index.cpu().numpy()
    return rows.take(torch.from_numpy(np.unique(index, return_index=True)[1]))


class CustomTest:
    """A user's own test, named as `package.module:Name`.

    It is called with the arrays z, y and given, and returns an effect and a p-value.
    It gets `groups`, `weights` and `domains` if it names them. One that does not name `groups`
    takes its rows to be independent, and so gets one row of each group.
    """

    def __init__(self, path: str, rows: Rows) -> None:
        self.path = path
        self.function = import_object(path)
        rows = rows.to(CPU)
        if not inspect.isroutine(self.function):
            raise InputError(f"The test {path!r} is not a function. See docs/extending.md.")
        named = inspect.signature(self.function).parameters
        if rows.weight is not None and "weights" not in named:
            raise InputError(f"The rows have weights, and the test {path!r} takes no `weights`.")
        if "groups" not in named:
            rows = one_row_per_group(rows)
        self.z = rows.x.double().numpy()
        self.y = rows.y.numpy()
        extras = {"groups": rows.group, "weights": rows.weight, "domains": rows.u}
        self.extras = {key: own for key, own in extras.items() if key in named and own is not None}

    def __call__(self, latent: int, given: frozenset[int]) -> Evidence:
        arrays = self.z[:, latent].copy(), self.y.copy(), self.z[:, sorted(given)]
        try:
            extras = {key: own.numpy().copy() for key, own in self.extras.items()}
            effect, p_value = map(float, self.function(*arrays, **extras))
        except Exception as error:
            raise InputError(
                f"The test {self.path!r} gave no effect and p-value: {one_line(error)}."
            ) from error
        if not (math.isfinite(effect) and 0 <= p_value <= 1):
            raise InputError(f"The test {self.path!r} gave the effect {effect} and p = {p_value}.")
        return Evidence(effect, p_value)
