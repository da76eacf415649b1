from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import r2_score

from cmbrl import CMBRLClassifier, CMBRLRegressor
from cmbrl.datasets.synthetic import SHORTCUT, planted_table
from cmbrl.learners.network import NetworkLearner
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.phase import fit_predictor
from cmbrl.predictor.tuning import choose_learner
from cmbrl.utils.rows import Hints
from tests.support import rows_of

SHORT = {"blanket.max_steps": 150, "predictor.max_steps": 400, "predictor.hidden": 32}
TASKS = {
    "classification": (CMBRLClassifier, LogisticRegression),
    "regression": (CMBRLRegressor, LinearRegression),
}


def unseen_score(model, table, columns=slice(None)):
    return model.score(table.x.loc[~table.seen, columns], table.y[~table.seen])


@pytest.mark.parametrize("column", ["reversed", "noise"])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_a_planted_column_costs_nothing_against_a_model_without_it(task, column):
    table, (kind, linear) = planted_table(200, task=task, unseen=column), TASKS[task]
    x, y, honest = table.x[table.seen], table.y[table.seen], table.x.columns.drop(SHORTCUT)
    model = kind(params=SHORT, random_state=0).fit(x, y, table.domain[table.seen])
    oracle = unseen_score(linear().fit(x[honest], y), table, honest)
    assert unseen_score(model, table) > oracle - 0.03
    if column == "noise":
        assert model.invariance_["status"] == "invariant"
    else:
        assert (model.invariance_["status"], model.invariance_["left_out"]) == (
            "corrected",
            [SHORTCUT],
        )
        assert unseen_score(linear().fit(x, y), table) < oracle - 0.25


def spread_shortcut(task):
    """Rows whose shortcut is in every latent, and new ones where it is reversed or absent."""
    turn = stats.ortho_group.rvs(11, random_state=0)
    tables = [planted_table(200, task=task, rows=8_000, unseen=u) for u in ("reversed", "absent")]
    seen, y = tables[0].seen, tables[0].y
    y = y / y.std() if task == "regression" else y
    rows = rows_of(tables[0].x[seen] @ turn, y[seen], tables[0].domain[seen])
    new = [rows_of(table.x[~seen] @ turn, y[~seen]) for table in tables]
    return replace(rows, hints=Hints().after_vae()), new


@pytest.mark.parametrize(
    ("task", "learner"),
    [(task, name) for task in TASKS for name in ("network", "linear", "boosting")]
    + [
        ("regression", "sklearn.linear_model:Ridge"),
        ("classification", "sklearn.linear_model:LogisticRegression"),
    ],
)
@pytest.mark.slow
def test_a_shortcut_spread_over_all_latents_is_corrected(task, learner):
    """It is scored where the shortcut is absent too, which a mere subtraction would fail."""
    rows, new = spread_shortcut(task)
    options = (("n_estimators", 300), ("max_depth", 3), ("learning_rate", 0.2)) * (
        learner == "boosting"
    )
    params = PredictorParams(learner, options, correction=True, hidden=32, max_steps=600)
    predictor, scores = fit_predictor(rows, choose_learner(params, task), params, 0).predictor, []
    for part in new:
        output = predictor.outputs(part.x[:, predictor.blanket]).numpy()
        right = (output.argmax(1) == part.y.numpy()).mean()
        scores.append(r2_score(part.y.numpy(), output) if task == "regression" else right)
    assert predictor.status == "corrected"
    assert min(scores) > (0.55 if task == "regression" else 0.75)


@pytest.mark.slow
def test_a_shortcut_that_no_straight_axis_shows_is_corrected():
    """It is whether two latents have the same sign. In the new domain it is reversed."""
    rng, domain = np.random.default_rng(0), np.arange(12_000) % 4
    z = rng.normal(size=(len(domain), 4))
    y = z[:, 0] + 0.8 * rng.normal(size=len(z)) > 0
    same = y ^ (rng.random(len(z)) > np.array([0.95, 0.85, 0.7, 0.1])[domain])
    z[:, 1] = np.abs(z[:, 1]) * np.sign(z[:, 2]) * (2 * same - 1)
    z[:, 1:3] += np.sign(z[:, 1:3])
    rows, new = (rows_of(z[part], 1 * y[part], domain[part]) for part in (domain < 3, domain == 3))
    params = PredictorParams(correction=True, hidden=32, max_steps=400)
    rows = replace(rows, hints=Hints(channels=1).after_vae())
    predictor = fit_predictor(rows, NetworkLearner(params), params, 0).predictor
    assert predictor.status == "corrected"
    assert (predictor.outputs(new.x[:, predictor.blanket]).argmax(1) == new.y).float().mean() > 0.72


@pytest.mark.parametrize("removable", [False, True])
def test_the_correction_is_refused_where_domains_are_merely_harder(removable):
    rng, domain = np.random.default_rng(0), np.arange(6_000) % 3
    y = rng.integers(2, size=len(domain))
    z = rng.normal(size=(len(y), 6)) + ((2 * y - 1) * np.array([0.7, 0.45, 0.2])[domain])[:, None]
    rows = replace(rows_of(z, y, domain), hints=Hints() if removable else Hints().after_vae())
    params = PredictorParams(hidden=32, max_steps=200)
    found, plain = (
        fit_predictor(rows, NetworkLearner(params), replace(params, correction=on), 0).predictor
        for on in (True, False)
    )
    assert found.status == "differs"
    assert not any(finding.removed for finding in found.findings)
    assert found.outputs(rows.x).equal(plain.outputs(rows.x))


def test_a_style_that_each_domain_gives_each_class_is_no_shortcut():
    """As in PACS: the classes are steady along some latents, and drawn anew along the others."""
    rng, domain = np.random.default_rng(0), np.arange(4_500) % 3
    y, styles = rng.integers(6, size=len(domain)), rng.normal(size=(3, 6, 12))
    shapes = rng.normal(size=(6, 8))[y]
    z = rng.normal(np.c_[shapes, (styles - styles.mean(0))[domain, y]])
    rows = rows_of(z @ stats.ortho_group.rvs(20, random_state=0), y, domain)
    rows, params = (
        replace(rows, hints=Hints().after_vae()),
        PredictorParams("linear", correction=True),
    )
    found = fit_predictor(rows, choose_learner(params, "classification"), params, 0).predictor
    assert not any(finding.removed for finding in found.findings)
