"""What a prediction relies on: its Markov blanket among some concepts.

The search is Phase II's IAMB, with the prediction in place of the label. Its test is a linear
regression, whose estimate is the share of the prediction's variance that a concept adds to others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from cmbrl.blanket.search import Evidence, Threshold, iamb
from cmbrl.concepts.scores import Scored
from cmbrl.inputs.dataset import Array
from cmbrl.utils.groups import Design
from cmbrl.utils.runtime import one_thread

LEVEL = 0.05
"""The chance that any concept joins the blanket of a prediction that depends on none."""
MIN_SHARE = 0.004
"""A concept must add this share of the variance of one output. Less is not worth reading."""
CANDIDATES = 500
"""The search takes so many concepts, those that explain most alone."""
RIDGE = 1e-6


@dataclass(frozen=True)
class ConceptShare:
    """One concept that a prediction relies on."""

    name: str
    kind: str
    share: float
    """Of the prediction's variance, beyond what the concepts before it explain."""
    towards: str | None
    """The class that more of it speaks for, or `higher` or `lower`. None if it has no order."""
    nuisance: str
    """The text that removes it."""


@one_thread()
def find_reliance(
    output: Array, concepts: Sequence[Scored], design: Design, classes: Sequence[str] | None
) -> list[ConceptShare]:
    """List the concepts that the outputs rely on, by falling share.

    `output` has a row of logits for classes, and otherwise numbers.
    """
    if classes:
        output = output - output.mean(1, keepdims=True)
    if not concepts or np.ptp(output, axis=0).max() < 1e-9:
        return []
    regression = _Regression(output, concepts, design)
    candidates = np.argsort(-regression.given(frozenset()).shares)[:CANDIDATES].tolist()

    @cache
    def estimates(given: frozenset[int]) -> list[float]:
        added = regression.given(frozenset(candidates[i] for i in given))
        shares: list[float] = (added.shares * (added.p_values < LEVEL / len(concepts))).tolist()
        return [shares[i] for i in candidates]

    rule = Threshold(MIN_SHARE / (len(classes) - 1 if classes else 1))
    search = iamb(lambda i, given: Evidence(estimates(given)[i]), rule, len(candidates))
    blanket = sorted(candidates[i] for i in search.selected)

    found: dict[int, ConceptShare] = {}
    for _ in blanket:
        added = regression.given(frozenset(found))
        best = max((i for i in blanket if i not in found), key=added.shares.__getitem__)
        concept = concepts[best]
        towards = _towards(added.covariances[best], classes) if concept.is_ordered else None
        share = float(added.shares[best])
        found[best] = ConceptShare(concept.name, concept.kind, share, towards, concept.nuisance)
    return sorted(found.values(), key=lambda own: -own.share)


def unexplained(found: Sequence[ConceptShare]) -> float:
    """Give the share of the prediction's variance that these concepts leave."""
    return max(1 - sum(own.share for own in found), 0)


def as_reliance_table(found: Sequence[ConceptShare]) -> pd.DataFrame:
    columns = [field.name for field in fields(ConceptShare)]
    return pd.DataFrame(map(vars, found), columns=columns).astype({"share": float})


def _towards(covariances: Array, classes: Sequence[str] | None) -> str:
    if classes:
        return classes[int(covariances.argmax())]
    return "higher" if covariances[0] > 0 else "lower"


class _Added(NamedTuple):
    """What each concept adds to some given ones."""

    shares: Array
    p_values: Array
    covariances: Array
    """(concepts, outputs): the partial covariances of its first column with the outputs."""


class _Regression:
    """Weighted least squares of the outputs on any concepts, from their covariances alone."""

    def __init__(self, output: Array, concepts: Sequence[Scored], design: Design) -> None:
        weight = design.weight / design.weight.sum()
        x = np.hstack([concept.values for concept in concepts])
        x, y = (np.sqrt(weight)[:, None] * (own - weight @ own) for own in (x, output))
        self.x = x / np.linalg.norm(x, axis=0).clip(1e-9)
        self.with_outputs = self.x.T @ y / np.linalg.norm(y)
        self.rows = design.effective_size(design.correlation(output))
        self.widths = np.array([concept.values.shape[1] for concept in concepts])
        self.starts = self.widths.cumsum() - self.widths
        self.correlations = cache(lambda column: self.x[:, column] @ self.x)
        # Concepts with the same number of columns are solved for together.
        self.batches = []
        for width in np.unique(self.widths):
            members = np.flatnonzero(self.widths == width)
            columns = self.starts[members, None] + np.arange(width)
            self.batches.append((members, columns, _gram(self.x, columns) + RIDGE * np.eye(width)))

    def given(self, given: frozenset[int]) -> _Added:
        """Take the given concepts out of the others and of the outputs, and regress the rest."""
        known = [self.starts[i] + j for i in sorted(given) for j in range(self.widths[i])]
        across = np.reshape([self.correlations(i) for i in known], (len(known), self.x.shape[1]))
        root = np.linalg.cholesky(across[:, known] + RIDGE * np.eye(len(known)))
        of_x, of_y = np.linalg.solve(root, across), np.linalg.solve(root, self.with_outputs[known])
        partial = self.with_outputs - of_x.T @ of_y
        shares = np.zeros(len(self.widths))
        for members, columns, gram in self.batches:
            slopes = np.linalg.solve(gram - _gram(of_x, columns), partial[columns])
            shares[members] = (slopes * partial[columns]).sum((1, 2))
        unexplained = (1 - np.square(of_y).sum() - shares).clip(1e-12)
        degrees = (self.rows - len(known) - self.widths - 1).clip(1e-9)
        f = shares.clip(0) / self.widths / (unexplained / degrees)
        return _Added(shares, special.fdtrc(self.widths, degrees, f), partial[self.starts])


def _gram(x: Array, columns: Array) -> Array:
    """Multiply each set of columns of x with itself. `columns` is (sets, width)."""
    sets = x.T[columns]
    return sets @ sets.swapaxes(1, 2)
