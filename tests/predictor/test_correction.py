from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import r2_score

from cmbrl import CMBRLClassifier, CMBRLRegressor
from cmbrl.datasets.planted import SHORTCUT, planted_table
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.network import average_output
from cmbrl.predictor.phase import fit_predictor
from cmbrl.runtime import CPU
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


@pytest.mark.parametrize("task", TASKS)
def test_a_shortcut_spread_over_all_latents_is_corrected(task):
    """It is scored where the shortcut is absent too, which a mere subtraction would fail."""
    turn, scores = stats.ortho_group.rvs(11, random_state=0), []
    tables = [planted_table(200, task=task, rows=8_000, unseen=u) for u in ("reversed", "absent")]
    seen, y = tables[0].seen, tables[0].y
    y = y / y.std() if task == "regression" else y
    rows = rows_of(tables[0].x[seen] @ turn, y[seen], tables[0].domain[seen])
    params = PredictorParams(correction=True, hidden=32, max_steps=600)
    predictor = fit_predictor(replace(rows, own_columns=False), params, 0, CPU)
    for table in tables:
        output = average_output(
            predictor.network, rows_of(table.x[~seen] @ turn, y[~seen]).x
        ).numpy()
        right = (output.argmax(1) == y[~seen]).mean()
        scores.append(r2_score(y[~seen], output) if task == "regression" else right)
    assert predictor.status == "corrected"
    assert min(scores) > (0.55 if task == "regression" else 0.75)


@pytest.mark.parametrize("own_columns", [False, True])
def test_the_correction_is_refused_where_domains_are_merely_harder(own_columns):
    rng, domain = np.random.default_rng(0), np.arange(6_000) % 3
    y = rng.integers(2, size=len(domain))
    z = rng.normal(size=(len(y), 6)) + ((2 * y - 1) * np.array([0.7, 0.45, 0.2])[domain])[:, None]
    rows, params = (
        replace(rows_of(z, y, domain), own_columns=own_columns),
        PredictorParams(hidden=32, max_steps=200),
    )
    found, plain = (
        fit_predictor(rows, replace(params, correction=on), 0, CPU) for on in (True, False)
    )
    assert found.status == "differs"
    assert found.after is not None
    assert average_output(found.network, rows.x).equal(average_output(plain.network, rows.x))
