"""Refinement learns from few labels without unsettling a model that is nearly always right."""

import numpy as np

from cmbrl.adaptation.refinement import Refinement
from cmbrl.adaptation.step import PredictedRows
from cmbrl.utils.groups import Design


def test_two_neighbouring_mistakes_in_fifty_move_no_log_odds_by_one():
    """The model is 98% sure of every row, and by chance its two mistakes lie side by side."""
    changes = []
    for seed in range(30):
        z = np.random.default_rng(seed).normal(size=(500, 2))
        output, y = np.sign(z[:, :1]) * np.log(49) * [-0.5, 0.5], 1 * (z[:50, 0] > 0)
        y[np.linalg.norm(z[:50] - z[0], axis=1).argsort()[:2]] ^= 1
        batch = PredictedRows(z, z, output, y, Design.of(500))
        refined = Refinement().fit(batch).step(batch).output
        changes.append(np.abs(np.diff(refined - output)).max())
    assert max(changes) < 1
