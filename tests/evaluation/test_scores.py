import numpy as np
import pytest
import torch
from sklearn import metrics

from cmbrl.evaluation.scores import Predictions
from cmbrl.inputs.target import Target
from cmbrl.report.performance import roc_points
from tests.support import rows_of


def scores(rows, output, target):
    return Predictions.of(rows, output, target).scores()


@pytest.mark.parametrize("classes", [2, 3])
def test_class_scores_equal_scikit_learns(classes):
    rng = np.random.default_rng(0)
    logits = torch.tensor(rng.normal(size=(200, classes)))
    y, p = (logits.numpy() + rng.gumbel(size=logits.shape)).argmax(1), logits.softmax(1).numpy()
    found = scores(rows_of(logits, y), logits, Target([*range(classes)]))
    truth = np.eye(classes)[y]
    ranked = (y, p[:, 1]) if classes == 2 else (truth, p)
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(*ranked))
    assert found["average_precision"] == pytest.approx(metrics.average_precision_score(*ranked))
    assert found["log_loss"] == pytest.approx(metrics.log_loss(y, p))
    each = [metrics.brier_score_loss(truth[:, k], p[:, k]) for k in range(classes == 2, classes)]
    assert found["brier"] == pytest.approx(sum(each))


def test_what_is_undefined_is_none_and_errors_have_the_labels_unit():
    found = scores(rows_of(np.zeros((3, 1)), [2, 2, 2]), torch.zeros(3, 2), Target(["a", "b"]))
    assert (found["accuracy"], found["auroc"], found["log_loss"]) == (0, None, None)
    found = scores(rows_of(np.zeros((2, 1)), [1.0, -3.0]), torch.zeros(2, 1), Target(None, 5, 10))
    assert found["mae"] == 20


def test_the_roc_curve_is_scikit_learns_with_ties_and_weights():
    rng = np.random.default_rng(0)
    p, positive, weight = rng.random(200).round(1), rng.random(200) < 0.3, rng.random(200)
    *wanted, _ = metrics.roc_curve(positive, p, sample_weight=weight, drop_intermediate=False)
    np.testing.assert_allclose(roc_points(p, positive, weight), wanted)
