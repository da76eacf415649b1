"""The calibration slope, against outputs whose true slope is known."""

import numpy as np
import pytest

from cmbrl.utils.calibration import calibration_slope


@pytest.mark.parametrize("width", [1, 3], ids=["number", "classes"])
def test_the_slope_is_found_and_its_influence_gives_its_standard_error(width):
    rng, slopes, errors = np.random.default_rng(0), [], []
    for _ in range(150):
        output = rng.normal(size=(400, width))
        noisy = 0.7 * output + np.arange(width) + rng.gumbel(size=output.shape)
        y = noisy[:, 0] if width == 1 else noisy.argmax(1)
        found = calibration_slope(output, y, rng.choice([1.0, 4.0], 400))
        slopes.append(found.value)
        errors.append(np.linalg.norm(found.influence))
    assert np.mean(slopes) == pytest.approx(0.7, abs=0.03)
    assert np.mean(errors) == pytest.approx(np.std(slopes), rel=0.15)


def test_constant_outputs_one_class_and_separated_classes_have_no_slope():
    logits, y = np.arange(-3.0, 3)[:, None] * [-1, 1], np.array([0, 0, 0, 1, 1, 1])
    for output, labels in ((0 * logits, y), (logits, 0 * y), (logits, y)):
        assert calibration_slope(output, labels, np.ones(6)) is None
