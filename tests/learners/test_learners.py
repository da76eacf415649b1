"""Each learner through the estimator: known answers, the check, storage, and clear errors."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from cmbrl import CMBRLClassifier, CMBRLRegressor, InputError, Objective, load
from cmbrl.datasets.synthetic import SHORTCUT, planted_table
from cmbrl.learners.base import cross_validate
from cmbrl.params.schema import PredictorParams
from cmbrl.predictor.tuning import choose_learner
from cmbrl.utils.folds import Folds
from tests.support import QUICK, predicted, rows_of

TREE = "sklearn.tree._tree.Tree"
RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
SITE = np.arange(300) % 3


def fit(learner, rows, **options):
    params = PredictorParams(learner, tuple(options.items()), hidden=16, max_steps=300)
    task = "regression" if rows.classes is None else "classification"
    return cross_validate(choose_learner(params, task), rows, Folds(rows, 4, 0), 0)


@pytest.mark.parametrize(
    ("kind", "learner"),
    [
        (CMBRLClassifier, ExtraTreesClassifier()),
        (CMBRLClassifier, "boosting"),
        (CMBRLClassifier, "linear"),
        (CMBRLRegressor, ExtraTreesRegressor(30, min_samples_leaf=3)),
        (CMBRLRegressor, "boosting"),
        (CMBRLRegressor, "linear"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:10]),
)
@pytest.mark.slow
def test_a_planted_shortcut_is_removed_and_the_saved_model_predicts_the_same(
    kind, learner, tmp_path
):
    task = "regression" if kind is CMBRLRegressor else "classification"
    table = planted_table(200, task=task, rows=1_000)
    model = kind(learner=learner, params={"blanket.max_steps": 150}, random_state=0)
    model.fit(table.x[table.seen], table.y[table.seen], table.domain[table.seen]).save(tmp_path)
    assert (model.invariance_["status"], model.invariance_["left_out"]) == ("corrected", [SHORTCUT])
    new = table.x[~table.seen].drop(columns=SHORTCUT)
    assert model.score(new, table.y[~table.seen]) > (0.6 if task == "regression" else 0.77)
    assert SHORTCUT not in model.get_feature_names_out()
    assert model.transform(new).shape[1] == len(model.get_feature_names_out())
    loaded = load(tmp_path, trust=[] if isinstance(learner, str) else [TREE])
    method = "predict" if task == "regression" else "predict_proba"
    np.testing.assert_array_equal(getattr(loaded, method)(new), getattr(model, method)(new))
    assert repr(loaded.learner) == repr(learner)


def test_a_kept_column_stays_though_it_is_noise_or_a_shortcut():
    table = planted_table(200, rows=1_000)
    params = {"blanket.max_steps": 150, "blanket.lenient": False, "data.keep": ["x9", SHORTCUT]}
    model = CMBRLClassifier(learner="linear", params=params, random_state=0)
    model.fit(table.x[table.seen], table.y[table.seen], table.domain[table.seen])
    assert {"x9", SHORTCUT} <= set(model.get_feature_names_out())
    assert model.invariance_["status"] == "differs"
    with pytest.raises(InputError, match=r"data\.keep needs the columns themselves"):
        model.set_params(params__latent__encoder="x").fit(table.x, table.y)


@pytest.mark.parametrize("regression", [False, True])
def test_the_linear_learner_equals_scikit_learns(regression):
    y = X @ [1, -1, 0] + RNG.normal(size=300)
    rows = rows_of(X, y if regression else 1 * (y > 0))
    found, folds = fit("linear", rows, penalty=0.1).out_of_fold, Folds(rows, 4, 0)
    training, held_out = folds.training[0].numpy(), folds.held_out[0].numpy()
    if regression:
        wanted = Ridge(0.05 * len(training)).fit(X[training], y[training]).predict(X[held_out])
        np.testing.assert_allclose(found[held_out, 0], wanted, atol=0.01)
    else:
        peer = LogisticRegression(C=20 / len(training)).fit(X[training], y[training] > 0)
        np.testing.assert_allclose(
            found[held_out].softmax(1), peer.predict_proba(X[held_out]), atol=0.01
        )


@pytest.mark.parametrize(
    "learner",
    [
        "network",
        "linear",
        "boosting",
        "sklearn.linear_model:Ridge",
        "irm",
        "pipeline",
        "blend",
        "sklearn.linear_model:Lars",
    ],
)
def test_a_row_counts_by_its_weight(learner):
    """Half of the rows have the slope 1 and the weight 1.8, and the others -1 and 0.2."""
    x, sign = np.random.default_rng(0).normal(size=(2_000, 1)), np.resize([1, -1], 2_000)
    rows = rows_of(x, sign * x[:, 0], np.arange(2_000) // 1_000)
    rows = replace(rows, weight=torch.tensor(1 + 0.8 * sign).float())
    if learner == "irm":
        params = PredictorParams(objective="irm", weight=0, hidden=16, max_steps=300)
        found = cross_validate(choose_learner(params, "regression"), rows, Folds(rows, 2, 0), 0)
    elif learner == "pipeline":
        own = choose_learner(PredictorParams(), "regression", make_pipeline(Ridge()))
        found = cross_validate(own, rows, Folds(rows, 2, 0), 0)
    elif learner == "blend":
        stacking = choose_learner(PredictorParams("blend", max_steps=300), "regression")
        found = stacking.tune(rows, Folds(rows, 4, 0), [[0]], len(rows), 0).tried
    else:
        found = fit(learner, rows)
    assert np.polyfit(x[:, 0], found.out_of_fold[:, 0], 1)[0] == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize("learner", ["boosting", "linear", "sklearn.tree:DecisionTreeClassifier"])
def test_out_of_fold_outputs_do_not_know_their_own_labels(learner):
    rows = rows_of(X, np.random.default_rng(1).integers(2, size=300))
    assert (fit(learner, rows).out_of_fold.argmax(1) == rows.y).float().mean() < 0.6


@pytest.mark.parametrize(
    "learner", ["boosting", "linear", LogisticRegression(), LinearSVC()], ids=str
)
@pytest.mark.parametrize("labels", [[0] * 19 + [1], [0, 2] * 9 + [1, 2]])
def test_a_class_may_be_missing_from_a_fold(learner, labels):
    model = CMBRLClassifier("erm", learner=learner, params={"data.validation": 0}).fit(
        X[:20], labels
    )
    p = model.predict_proba(X)
    assert p.shape == (300, len(set(labels)))
    assert p.sum(1) == pytest.approx(1)


def test_an_estimator_without_probabilities_gets_calibrated_ones():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4_000, 1))
    model = CMBRLClassifier("erm", learner=LinearSVC(), random_state=0).fit(
        x, 2 * x[:, 0] + rng.logistic(size=4_000) > 0
    )
    assert model.predict_proba([[0.5], [-1]])[:, 1] == pytest.approx([0.731, 0.119], abs=0.04)


def test_a_seed_reaches_an_estimator_inside_a_pipeline():
    learner = make_pipeline(StandardScaler(), ExtraTreesClassifier(5))
    first, same, other = (
        CMBRLClassifier("erm", learner=learner, random_state=seed)
        .fit(X, X[:, 0] > 0)
        .predict_proba(X[:, ::-1])
        for seed in (0, 0, 1)
    )
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)
    assert not hasattr(learner[-1], "estimators_")


def test_types_are_loaded_only_when_trusted(tmp_path, capsys):
    model = CMBRLClassifier("erm", learner=DecisionTreeClassifier()).fit(X, X[:, 0] > 0)
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match=f"--trust {TREE}"):
        load(tmp_path / "model")
    np.savez(tmp_path / "new.npz", x=X)
    found = predicted(tmp_path / "model", tmp_path / "new.npz", "--trust", TREE)
    assert found["prediction"].tolist() == model.predict(X).tolist()


def test_loading_imports_no_module_that_the_model_names(tmp_path, monkeypatch):
    CMBRLClassifier("linear").fit(X, X[:, 0] > 0).save(tmp_path / "model")
    (tmp_path / "planted_module.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    stored = json.loads((tmp_path / "model/model.json").read_bytes())
    for key in ("method", "predictor.learner", "predictor.objective", "images.backbone"):
        stored["params"][key] = "planted_module:Name"
    (tmp_path / "model/model.json").write_text(json.dumps(stored))
    assert load(tmp_path / "model").score(X, X[:, 0] > 0) > 0.9


def test_what_cannot_be_stored_is_refused_when_it_is_saved(tmp_path):
    learner = make_pipeline(FunctionTransformer(lambda x: x), LogisticRegression())
    model = CMBRLClassifier("erm", learner=learner).fit(X, X[:, 0] > 0)
    with pytest.raises(InputError, match="Pipeline cannot be stored without a pickle"):
        model.save(tmp_path)
    assert not list(tmp_path.iterdir())


class Idle(Objective):
    pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learner": StandardScaler()}, "StandardScaler has no method predict_proba"),
        ({"learner": object()}, "object has no method fit"),
        ({"learner": Idle}, "Idle has no method forward"),
        ({"learner": "forest"}, "predictor.learner must be .*'boosting'.*not 'forest'"),
        ({"method": "no_such_package.module:Name"}, "Cannot import 'no_such_package.module:Name'"),
        ({"method": "sklearn.svm:Nothing"}, "Cannot import 'sklearn.svm:Nothing'"),
        ({"method": "irm", "learner": "boosting"}, "irm trains the network, and not boosting"),
        (
            {"params": {"predictor.objective": "sklearn.svm:SVC"}},
            "not a subclass of cmbrl.Objective",
        ),
        ({"method": "boosting", "params": {"predictor.options.max_dept": 3}}, "mean 'max_depth'"),
        ({"method": "boosting", "params": {"predictor.options.max_depth": 99}}, "'max_depth': 99"),
        ({"method": "sklearn.svm:SVC", "params": {"predictor.options.D": 3}}, "argument 'D'"),
    ],
)
def test_a_bad_learner_gets_one_line_that_names_it(arguments, message):
    with pytest.raises(InputError, match=message) as error:
        CMBRLClassifier(**arguments).fit(X, X[:, 0] > 0, SITE)
    assert "\n" not in str(error.value)


def test_two_threads_never_train_catboost_at_once(monkeypatch):
    """That can crash the process, but too rarely for a test to wait for it."""
    from catboost import CatBoost

    train, running, counts = CatBoost.fit, [], []

    def watched(model, *arguments, **options):
        running.append(None)
        counts.append(len(running))
        try:
            return train(model, *arguments, **options)
        finally:
            running.pop()

    monkeypatch.setattr(CatBoost, "fit", watched)
    rows = rows_of(X, X[:, 0])
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda _: fit("boosting", rows, n_estimators=50), range(2))
    assert counts == [1] * 8
    assert torch.equal(one.ensemble.outputs(rows.x), other.ensemble.outputs(rows.x))


@pytest.mark.parametrize("learner", ["boosting", DecisionTreeClassifier(), DecisionTreeClassifier])
def test_a_grid_search_reaches_the_learners_depth_and_single_keys(learner):
    """Stumps cannot learn an exclusive or."""
    given = {"predictor": {"folds": 2}}
    model = CMBRLClassifier("erm", learner=learner, params=given, random_state=0)
    grid = {"learner__max_depth": [1, 8], "params__data.validation": [0.1]}
    search = GridSearchCV(model, grid, cv=2).fit(X[:, :2], X[:, 0] * X[:, 1] > 0)
    low, high = search.cv_results_["mean_test_score"]
    assert low < 0.65 < 0.75 < high
    found = clone(search.best_estimator_).get_params()
    assert (found["learner__max_depth"], found["params__predictor.folds"]) == (8, 2)
    assert given == {"predictor": {"folds": 2}}


def test_set_params_names_a_misspelt_key():
    with pytest.raises(InputError, match=r"Did you mean 'latent\.steps'"):
        CMBRLClassifier(params=QUICK).set_params(params__latent__stepz=3)
