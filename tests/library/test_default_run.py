import pytest

from cmbrl.params.methods import apply_method
from cmbrl.params.schema import Params
from cmbrl.steps.job import Job


@pytest.mark.slow
def test_the_default_run_ignores_the_colour():
    """Following the colour scores 10% in the unseen domain, and the shape alone at most 75%."""
    metrics = Job(apply_method(Params()), scores_only=True).run_all().evaluation.metrics
    assert metrics["test"]["accuracy"] >= 0.70


@pytest.mark.slow
def test_the_papers_method_drops_the_colour_and_does_not_reverse_it():
    params = apply_method(Params("cmbrl-paper"))
    metrics = Job(params, scores_only=True).run_all().evaluation.metrics
    assert metrics["blanket"]["names"] == ["z0"]
    assert min(metrics[split]["accuracy"] for split in ("validation", "test")) > 0.6
