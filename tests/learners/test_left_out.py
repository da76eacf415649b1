"""A left-out domain is really left out, and a model with a remedy by weights leaves domains out."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from cmbrl.inputs.dataset import Dataset
from cmbrl.inputs.tables.reader import TableReader
from cmbrl.inputs.wide import WideFeatures
from cmbrl.learners.linear import LinearLearner
from cmbrl.predictor.phase import leave_domains_out
from cmbrl.predictor.scores import LabelScorer
from cmbrl.shortcuts.remedy import Remedy
from cmbrl.steps.job import Job
from cmbrl.utils.folds import Splits
from cmbrl.utils.runtime import one_thread
from tests.support import quick, rows_of

DOMAIN = np.arange(600) % 3


@pytest.mark.parametrize("kind", ["words", "vectors", "residual"])
def test_a_left_out_domains_labels_change_nothing_in_the_model_that_scores_it(kind):
    rng = np.random.default_rng(100)
    x = rng.normal(size=(600, 40))
    y = 1 * (x[:, :20].sum(1) > 0)
    wide = {
        "words": WideFeatures("words", 0, sparse.csr_array(x.clip(0))),
        "vectors": WideFeatures("meaning", 1, x),
        "residual": WideFeatures("rest", None, x, encoded=2),
    }[kind]

    @one_thread()
    def outputs_by_domain(y):
        rows = rows_of(x[:, :2], y, DOMAIN)
        scorer = LabelScorer([wide], rows.origin, rows, 0)
        domains = leave_domains_out(scorer.rows, Remedy(), scorer, 3, 0)
        outputs = []
        for u, fold in enumerate(domains.folds.fold[:3]):
            seen = domains.rows.take(domains.folds.training[fold])
            model = LinearLearner(penalty=0.01).fit(seen, Splits.whole(seen), 0).ensemble
            outputs.append(model.outputs(domains.scored.x[u::3]))
        return outputs

    before = outputs_by_domain(y)
    after = outputs_by_domain(np.where(DOMAIN == 0, rng.permutation(y), y))
    assert (before[0].argmax(1).numpy() == y[::3]).mean() > 0.75, "The score carries the signal."
    torch.testing.assert_close(after[0], before[0], atol=0, rtol=0)
    assert (after[1] - before[1]).abs().max() > 0.5


def test_intervals_and_the_forecast_hold_in_a_new_domain_after_a_remedy_by_weights():
    """Each site shifts the label, by twice as much as the noise. Ordinary folds cannot see that."""
    rng, site = np.random.default_rng(100), np.arange(6_000) // 150
    cause, noise = rng.normal(size=(2, len(site)))
    y = cause + rng.normal(size=40)[site] + 0.5 * noise
    scanner = 1.0 * (y + 2 * rng.normal(size=len(y)) > 0)
    signature = rng.normal(size=(40, 4))[site] + 0.05 * rng.normal(size=(len(y), 4))
    x = np.column_stack([cause, np.abs(3 * scanner + rng.normal(size=len(y))), signature])
    data = Dataset(x, y, site.astype(str), nuisance=pd.DataFrame({"scanner": scanner}))
    params = quick(
        {"data.test_domain": [str(number) for number in range(12, 40)]},
        {"predictor.correction": False},
    )
    evaluation = Job(params, lambda: data).run_all().evaluation
    metrics = evaluation.metrics
    assert evaluation.model.predictor.erasure is not None, "The remedy has weights."
    assert metrics["next_domain"]["left_out"]
    assert metrics["test"]["coverage"] > 0.85
    low, high = metrics["next_domain"]["intervals"]["rmse"]
    assert low < metrics["test"]["rmse"] < high
    assert metrics["next_domain"]["rmse"] > 1.2 * metrics["validation"]["rmse"]


def test_the_scores_are_learnt_under_a_nuisances_weights_from_data_that_is_read_once(monkeypatch):
    """A text names its scanner, which agrees with the label 90% of the time, and nothing else."""
    rng, fits, fit = np.random.default_rng(100), [], TableReader.fit
    y = rng.integers(2, size=2_000)
    scanner = np.where(rng.random(len(y)) < 0.9, y, 1 - y)
    texts = [f"scanner{s} visit{rng.integers(30)} room{rng.integers(30)}" for s in scanner]
    data = Dataset(pd.DataFrame({"note": texts}), y, nuisance=pd.DataFrame({"s": 1.0 * scanner}))
    monkeypatch.setattr(TableReader, "fit", lambda *given: fits.append(None) or fit(*given))
    values = {"data.text": ["note"], "data.text_backbone": "none", "predictor.learner": "linear"}
    job = Job(quick(values), lambda: data).run_all()
    trained, rows = job.product("train_predictor"), job.rows("training").origin
    plain, weighted = (
        abs(np.corrcoef(scores.values[rows, 0], scanner[rows])[0, 1])
        for scores in (trained.plain_scores, trained.scores)
    )
    assert plain > 0.9
    assert weighted < 0.3
    assert len(fits) == 1
    assert job.evaluation.model.blanket is job.product("verify")
