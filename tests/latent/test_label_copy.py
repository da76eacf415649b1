"""The paper's method on pixels: the label is copied, and Eq. 7 fills the copy from the shape."""

import numpy as np
import pytest

from cmbrl import CMBRLClassifier, CMBRLRegressor, load


def bars(classes, channels, agreement, seed):
    """A bar whose place is the class. Its channel agrees with the class that often."""
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=600)
    colour = np.where(rng.random(len(y)) < agreement, y, y + 1) % channels
    x = np.zeros((len(y), channels, 9, 9), dtype="float32")
    x[np.arange(len(y)), colour, 3 * y] = rng.uniform(0.7, 1, (len(y), 9))
    return x, y


@pytest.mark.parametrize(
    ("method", "classes", "channels"),
    [("cmbrl-paper", 3, 3), ("cmbrl-paper", 2, 1), ("icarl", 2, 2)],
)
def test_the_blanket_has_the_copy_and_the_colour_is_ignored(method, classes, channels, tmp_path):
    x, y = bars(classes, channels, 0.85, 0)
    params = {"latent.steps": 300, "latent.hidden": 32, "predictor.max_steps": 200}
    model = CMBRLClassifier(method, params=params).fit(x, y, np.arange(len(y)) % 2)
    assert set(range(classes - 1)) <= set(model.blanket_)
    reversed_x, reversed_y = bars(classes, channels, 0, 1)
    assert model.score(reversed_x, reversed_y) > 0.95
    model.save(tmp_path)
    np.testing.assert_array_equal(load(tmp_path).predict_proba(x), model.predict_proba(x))


def test_a_number_is_copied_too():
    x, y = bars(2, 2, 0.85, 0)
    params = {"latent.steps": 300, "latent.hidden": 32, "predictor.max_steps": 200}
    model = CMBRLRegressor("cmbrl-paper", params=params).fit(x, 10.5 * y)
    reversed_x, reversed_y = bars(2, 2, 0, 1)
    assert model.score(reversed_x, 10.5 * reversed_y) > 0.8
