"""The model of the shortcuts: what they said about the label in training.

Its outputs are the features whose meaning `tilt` learns again in a new domain. So a shortcut of
any form needs only a few new numbers there.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from cmbrl.adaptation.levels import Levels, fit_levels, normal_scores
from cmbrl.adaptation.tilt import Tilt, fit_tilt
from cmbrl.inputs.dataset import Array
from cmbrl.learners.boosting import BoostingLearner
from cmbrl.learners.cross_validation import cross_validate
from cmbrl.learners.protocol import Ensemble
from cmbrl.predictor.predictor import Predictor
from cmbrl.shortcuts.check import chi2_tail
from cmbrl.utils.folds import Folds
from cmbrl.utils.outputs import as_array, observed
from cmbrl.utils.rows import Rows

MOST_CLASSES, MOST_SUSPECTS, MOST_RAW = 20, 12, 40
LEVEL = 0.01
LEARNT_SPREAD, RAW_SPREAD = 1.0, 0.2


@dataclass(frozen=True)
class Suspect:
    finding: int
    """Its position among the predictor's findings."""
    inputs: list[int]
    """Its positions among the shortcuts' values."""
    relations: list[float]
    """In each training domain, its correlation with the rest of the prediction."""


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
        cls, predictor: Predictor, rows: Rows, output: Array, seed: int
    ) -> tuple[Self, Array] | None:
        """Learn from training rows and their held-out outputs. Also returns their features.

        None if there is no shortcut. A marker of the domain says nothing within one, so it is none.
        """
        blanket, found = predictor.blanket or [], list(enumerate(predictor.findings))
        named = {i: f.latents for i, f in found if f.kind == "column"}
        direction = next((i for i, f in found if f.kind == "direction"), None)
        columns = sorted({latent for latents in named.values() for latent in latents})
        axes = np.zeros((rows.x.shape[1], 0 if direction is None else predictor.axes.shape[1]))
        axes[blanket] = as_array(predictor.axes)[:, : axes.shape[1]]
        if not (columns or axes.size) or (rows.classes or 0) > MOST_CLASSES:
            return None
        z, y = as_array(rows.x), as_array(rows.y)
        values = np.hstack([z[:, columns], z @ axes])
        score = y if rows.classes else normal_scores(y)
        seen = replace(rows, x=torch.tensor(values).float(), y=torch.tensor(score).to(rows.y))
        trees = cross_validate(
            BoostingLearner(60, 0.25, 4, max_bin=32), seen, Folds(seen, 2, seed), seed
        )
        truth = observed(score, output.shape[1])
        linear = _ridge(values - values.mean(0), truth, 10) * (2 if rows.classes else 1)
        features = np.hstack([as_array(trees.out_of_fold), values @ linear])
        given = truth if rows.classes else np.vander(score, 4)
        leak = _ridge(_less(features, given), _less(output, given), len(y) / 100)
        levels = fit_levels(output - features @ leak, y)
        model = cls(columns, axes, trees.ensemble, linear, leak, levels, [])
        inputs = {i: [columns.index(latent) for latent in own] for i, own in named.items()}
        if direction is not None:
            inputs = {direction: list(range(len(columns), values.shape[1]))} | inputs
        suspects = [Suspect(i, own, []) for i, own in inputs.items()][:MOST_SUSPECTS]
        return replace(model, suspects=suspects), features

    @property
    def latents(self) -> list[int]:
        return sorted({*self.columns, *np.flatnonzero(self.axes.any(1)).tolist()})

    def values(self, z: Array) -> Array:
        return np.hstack([z[:, self.columns], z @ self.axes])

    def features(self, values: Array) -> Array:
        return np.hstack([self._by_trees(values), values @ self.linear])

    def _by_trees(self, values: Array) -> Array:
        return as_array(self.trees.outputs(torch.tensor(values).float()))

    def stable(self, output: Array, features: Array) -> Array:
        """Take out of the model's outputs what they still owe to the shortcuts."""
        return output - features @ self.leak

    def relations(self, values: Array, output: Array) -> list[float]:
        """Correlate each suspect's part in the shortcuts' prediction with the stable outputs."""
        whole, rest = self._by_trees(values), self.stable(output, self.features(values))
        rest = _centred(rest)
        found = []
        for suspect in self.suspects:
            without = values * ~np.isin(np.arange(values.shape[1]), suspect.inputs)
            own = _centred(whole - self._by_trees(without))
            found.append((own * rest).sum() / (np.linalg.norm(own) * np.linalg.norm(rest) + 1e-9))
        return [float(value) for value in found]

    def relearn(self, values: Array, features: Array, p: Array) -> Tilt | None:
        """Learn what the shortcuts mean in some rows, given the probabilities of their levels.

        The tilt reads the features and then the values. The values get a weight only if the
        features are shown not to suffice. None if the shortcuts are not shown to mean anything.
        """
        codes = self.levels.codes
        outcomes = max(len(codes) - 1, 1)
        spreads = np.full(features.shape[1], LEARNT_SPREAD)
        tilt, degrees = fit_tilt(features, p, codes, spreads), 2 * outcomes**2
        tilt = replace(tilt, weights=np.pad(tilt.weights, ((0, values.shape[1]), (0, 0))))
        if 1 < values.shape[1] <= MOST_RAW:
            spreads = np.append(spreads, np.full(values.shape[1], RAW_SPREAD))
            wider = fit_tilt(np.hstack([features, values]), p, codes, spreads)
            if wider.gain - tilt.gain > 2 * (more := values.shape[1] * outcomes):
                tilt, degrees = wider, degrees + more
        if chi2_tail(2 * tilt.gain, degrees) > LEVEL:
            return None
        shrink = 1 - degrees / (2 * tilt.gain)
        return Tilt(shrink * tilt.weights, shrink * tilt.bias, tilt.gain)


def _ridge(x: Array, y: Array, penalty: float) -> Array:
    return np.linalg.solve(x.T @ x + penalty * np.eye(x.shape[1]), x.T @ y)


def _less(values: Array, given: Array) -> Array:
    return values - given @ np.linalg.lstsq(given, values)[0]


def _centred(output: Array) -> Array:
    """Centre each column and, for logits, each row, whose level means nothing."""
    output = output - output.mean(1, keepdims=True) * (output.shape[1] > 1)
    return output - output.mean(0)
