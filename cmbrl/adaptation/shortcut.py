"""A model of what the shortcuts said about the label in training.

Its outputs are the features whose meaning `Relearning` learns again in a new domain. So a shortcut
of any form needs only a few new numbers there.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from cmbrl.adaptation.levels import ClassLevels, NumberLevels
from cmbrl.adaptation.step import PredictedRows
from cmbrl.inputs.dataset import Array
from cmbrl.learners.base import Ensemble
from cmbrl.learners.boosting import BoostingLearner
from cmbrl.predictor.predictor import Predictor
from cmbrl.shortcuts.findings import Finding
from cmbrl.utils.folds import Splits
from cmbrl.utils.linear import residuals, ridge
from cmbrl.utils.outputs import as_array, normal_scores, observed
from cmbrl.utils.rows import Rows

MAX_SUSPECTS = 12
"""The audit watches no more."""


@dataclass(frozen=True)
class SuspectCorrelations:
    """How one suspected shortcut correlated with the rest of the prediction."""

    finding: int
    """Its position among the predictor's findings."""
    inputs: list[int]
    """Its positions among the shortcuts' values."""
    correlations: list[float]
    """One for each training domain or, after relearning, that of the new domain."""


@dataclass(frozen=True)
class ShortcutModel:
    """Boosted trees and a ridge regression that predict the label from the shortcuts alone."""

    columns: list[int]
    """The latents that are shortcuts themselves."""
    axes: Array
    """(all latents, axes): the directions that are."""
    trees: Ensemble
    linear: Array
    leak: Array
    """(features, outputs): the regression of the model's outputs on the features, given y."""
    levels: ClassLevels | NumberLevels
    """Calibrated for the outputs without that leak."""
    suspects: list[SuspectCorrelations]

    @classmethod
    def fit(
        cls, predictor: Predictor, findings: list[int], rows: Rows, others: PredictedRows, seed: int
    ) -> Self | None:
        """Learn the features from `rows`, and their leak into the outputs from `others`."""
        found = {i: predictor.findings[i] for i in findings}
        named = {i: own.latents for i, own in found.items() if own.kind == "column"}
        columns = sorted({latent for latents in named.values() for latent in latents})
        inputs = {i: [columns.index(latent) for latent in own] for i, own in named.items()}
        axes = np.zeros((rows.x.shape[1], 0))
        if directions := [i for i, own in found.items() if own.is_spread]:
            axes = np.zeros((rows.x.shape[1], predictor.axes.shape[1]))
            axes[predictor.blanket or []] = as_array(predictor.axes)
            inputs = {directions[0]: [len(columns) + i for i in range(axes.shape[1])]} | inputs
        if not (columns or axes.size):
            return None
        trees, linear = _fit_features(_values(as_array(rows.x), columns, axes), rows, seed)

        features, y = _features(trees, linear, _values(others.z, columns, axes)), others.y
        given = observed(y, rows.classes) if rows.classes else np.vander(normal_scores(y), 4)
        leak = ridge(residuals(features, given), residuals(others.output, given), len(y) / 100)
        stable, person = others.output - features @ leak, others.design.person
        levels = ClassLevels.fit(stable, y) if rows.classes else NumberLevels.fit(stable, y, person)
        suspects = [SuspectCorrelations(i, own, []) for i, own in inputs.items()]
        return cls(columns, axes, trees, linear, leak, levels, suspects[:MAX_SUSPECTS])

    @property
    def latents(self) -> list[int]:
        return sorted({*self.columns, *np.flatnonzero(self.axes.any(1)).tolist()})

    def covers(self, finding: Finding) -> bool:
        if finding.is_spread:
            return bool(self.axes.size)
        return finding.kind == "column" and set(finding.latents) <= set(self.columns)

    def values(self, z: Array) -> Array:
        return _values(z, self.columns, self.axes)

    def features(self, values: Array) -> Array:
        return _features(self.trees, self.linear, values)

    def stable(self, output: Array, features: Array) -> Array:
        """Take out of the model's outputs what they still owe to the shortcuts."""
        return output - features @ self.leak

    def correlations(self, rows: PredictedRows) -> list[float]:
        """Correlate each suspect's part in the trees' prediction with the stable outputs.

        As everywhere in the audit, the rows count without their weights.
        """
        values = self.values(rows.z)
        features = self.features(values)
        stable, found = _centred(self.stable(rows.output, features)), []
        for suspect in self.suspects:
            without = values.copy()
            without[:, suspect.inputs] = 0
            part = _centred((features - self.features(without))[:, : stable.shape[1]])
            norms = np.linalg.norm(part) * np.linalg.norm(stable)
            found.append(float((part * stable).sum() / (norms + 1e-9)))
        return found

    def measured_in(self, domains: list[PredictedRows]) -> Self:
        """Record the suspects' correlations in those domains, for the audit to compare with."""
        found = np.transpose([self.correlations(domain) for domain in domains]).tolist()
        pairs = zip(self.suspects, found, strict=True)
        return replace(self, suspects=[replace(own, correlations=new) for own, new in pairs])


def _fit_features(values: Array, rows: Rows, seed: int) -> tuple[Ensemble, Array]:
    """Fit the trees and the linear model. A number is replaced by its normal scores."""
    y = as_array(rows.y) if rows.classes else normal_scores(as_array(rows.y))
    rows = replace(rows, x=torch.tensor(values).float(), y=torch.tensor(y).to(rows.y))
    trees = BoostingLearner(30, 0.3, 4, max_bin=32).fit(rows, Splits.whole(rows), seed).ensemble
    linear = ridge(values - values.mean(0), observed(y, rows.classes or 1), 10)
    return trees, 2 * linear if rows.classes else linear  # Near 50%, a logit moves twice as far.


def _values(z: Array, columns: list[int], axes: Array) -> Array:
    return np.hstack([z[:, columns], z @ axes])


def _features(trees: Ensemble, linear: Array, values: Array) -> Array:
    return np.hstack([as_array(trees.outputs(torch.tensor(values).float())), values @ linear])


def _centred(output: Array) -> Array:
    """Centre each column and, for logits, each row, whose level means nothing."""
    if output.shape[1] > 1:
        output = output - output.mean(1, keepdims=True)
    return output - output.mean(0)
