"""The model of the shortcuts: what they said about the label in training.

Its outputs are the features whose meaning `Relearning` learns again in a new domain. So a shortcut
of any form needs only a few new numbers there.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from cmbrl.adaptation.levels import Levels, fit_levels
from cmbrl.adaptation.step import Batch
from cmbrl.inputs.dataset import Array
from cmbrl.learners.boosting import BoostingLearner
from cmbrl.learners.protocol import Ensemble
from cmbrl.predictor.predictor import Predictor
from cmbrl.shortcuts.findings import Finding
from cmbrl.utils.folds import Splits
from cmbrl.utils.outputs import as_array, normal_scores, observed
from cmbrl.utils.rows import Rows

MAX_CLASSES, MAX_SUSPECTS = 20, 12


@dataclass(frozen=True)
class Suspect:
    finding: int
    """Its position among the predictor's findings."""
    inputs: list[int]
    """Its positions among the shortcuts' values."""
    relations: list[float]
    """In each domain that it was learnt for, its correlation with the rest of the prediction."""


def suspects_of(predictor: Predictor, classes: int | None) -> list[list[int]]:
    """List the positions of the findings that were removed, and apart those that were kept.

    A marker of the domain says nothing within one, so it is in neither.
    """
    found = [(i, f.removed) for i, f in enumerate(predictor.findings) if f.kind != "marker"]
    groups = ([i for i, removed in found if removed == wanted] for wanted in (False, True))
    return [group for group in groups if group and (classes or 0) <= MAX_CLASSES]


@dataclass(frozen=True)
class ShortcutModel:
    columns: list[int]
    """The latents that are shortcuts themselves."""
    axes: Array
    """(all latents, axes): the directions that are."""
    trees: Ensemble
    linear: Array
    leak: Array
    """(features, outputs): how far the model's outputs follow the features, given the label."""
    levels: Levels
    """Calibrated for the outputs without that leak."""
    suspects: list[Suspect]

    @classmethod
    def fit(
        cls,
        predictor: Predictor,
        findings: list[int],
        rows: Rows,
        others: Batch,
        seed: int,
    ) -> Self | None:
        """Learn the features from `rows`, and how the model's outputs follow them from `others`."""
        found = {i: predictor.findings[i] for i in findings}
        named = {i: f.latents for i, f in found.items() if f.kind == "column"}
        direction = next((i for i, f in found.items() if f.is_spread), None)
        columns = sorted({latent for latents in named.values() for latent in latents})
        axes = np.zeros((rows.x.shape[1], 0 if direction is None else predictor.axes.shape[1]))
        axes[predictor.blanket or []] = as_array(predictor.axes)[:, : axes.shape[1]]
        if not (columns or axes.size):
            return None
        values, y = _values(as_array(rows.x), columns, axes), as_array(rows.y)
        score = y if rows.classes else normal_scores(y)
        seen = replace(rows, x=torch.tensor(values).float(), y=torch.tensor(score).to(rows.y))
        learner = BoostingLearner(30, 0.3, 4, max_bin=32)
        trees = learner.fit(seen, Splits.whole(seen), seed).ensemble
        truth = observed(score, others.output.shape[1])
        linear = _ridge(values - values.mean(0), truth, 10) * (2 if rows.classes else 1)

        features, y = _features(trees, linear, _values(others.z, columns, axes)), others.y
        given = observed(y, rows.classes) if rows.classes else np.vander(normal_scores(y), 4)
        leak = _ridge(_less(features, given), _less(others.output, given), len(y) / 100)
        levels = fit_levels(others.output - features @ leak, y, others.design.person)
        inputs = {i: [columns.index(latent) for latent in own] for i, own in named.items()}
        if direction is not None:
            inputs = {direction: list(range(len(columns), values.shape[1]))} | inputs
        suspects = [Suspect(i, own, []) for i, own in inputs.items()][:MAX_SUSPECTS]
        return cls(columns, axes, trees, linear, leak, levels, suspects)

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

    def relations(self, batch: Batch) -> list[float]:
        """Correlate each suspect's part in the shortcuts' prediction with the stable outputs.

        As everywhere in the audit, the rows count without their weights.
        """
        values = self.values(batch.z)
        kept = [~np.isin(np.arange(values.shape[1]), own.inputs) for own in self.suspects]
        stacked = self.features(np.concatenate([values, *(values * mask for mask in kept)]))
        whole, *without = np.split(stacked, len(kept) + 1)
        rest = _centred(self.stable(batch.output, whole))
        parts = [_centred((whole - own)[:, : rest.shape[1]]) for own in without]
        norm = np.linalg.norm(rest)
        return [float((own * rest).sum() / (np.linalg.norm(own) * norm + 1e-9)) for own in parts]

    def expecting(self, domains: list[Batch]) -> Self:
        """Record the suspects' relations in those domains, for the audit to compare with."""
        found = np.transpose([self.relations(domain) for domain in domains]).tolist()
        pairs = zip(self.suspects, found, strict=True)
        return replace(self, suspects=[replace(suspect, relations=own) for suspect, own in pairs])


def _values(z: Array, columns: list[int], axes: Array) -> Array:
    return np.hstack([z[:, columns], z @ axes])


def _features(trees: Ensemble, linear: Array, values: Array) -> Array:
    return np.hstack([as_array(trees.outputs(torch.tensor(values).float())), values @ linear])


def _ridge(x: Array, y: Array, penalty: float) -> Array:
    return np.linalg.solve(x.T @ x + penalty * np.eye(x.shape[1]), x.T @ y)


def _less(values: Array, given: Array) -> Array:
    return values - given @ np.linalg.lstsq(given, values)[0]


def _centred(output: Array) -> Array:
    """Centre each column and, for logits, each row, whose level means nothing."""
    output = output - output.mean(1, keepdims=True) * (output.shape[1] > 1)
    return output - output.mean(0)
