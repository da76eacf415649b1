"""The simple models that a run is compared with: a constant, a linear model and boosting.

They are the methods `linear` and `boosting`, on the same training rows. On large data they get a
sample of the rows, and fewer rounds.
"""

from dataclasses import dataclass

from cmbrl.inputs.dataset import Array
from cmbrl.inputs.prepare import Prepared
from cmbrl.learners.base import Learner, Networks, cross_validate, refit
from cmbrl.learners.boosting import BoostingLearner
from cmbrl.learners.linear import LinearLearner
from cmbrl.params.schema import PredictorParams
from cmbrl.utils.folds import Folds
from cmbrl.utils.outputs import as_array
from cmbrl.utils.progress import run_in_background
from cmbrl.utils.runtime import one_thread, torch_generator

MAX_ROWS, MAX_VALUES, MIN_ROWS = 30_000, 1_500_000, 1_000
MAX_WORK, MIN_ROUNDS = 10_000_000, 50
"""Boosting's work is rows times rounds, times the classes if there are more than two."""
MAX_CLASSES = 100
SPLITS = ("validation", "test")


@dataclass(frozen=True)
class References:
    outputs: dict[str, dict[str, Array]]
    """By reference, and then by split."""
    rows: int
    """How many rows the linear model and boosting were trained on."""


@one_thread()
def fit_references(prepared: Prepared, seed: int, with_refit: bool) -> References:
    """Fit the references. The folds' models predict the validation rows, and a refit the test."""
    training, usual = prepared.training, BoostingLearner()
    count = min(MAX_ROWS, max(MAX_VALUES // training.x.shape[1], MIN_ROWS))
    rows = labelled = training.sample(count, torch_generator(seed, "reference rows"))
    if with_refit:
        more = prepared.validation.clipped()
        labelled = rows.joined(more.sample(count - len(rows), torch_generator(seed, "more rows")))
    folds, classes = Folds(rows, PredictorParams().folds, seed), rows.classes or 1
    work = len(rows) * (classes if classes > 2 else 1)
    rounds = min(max(MAX_WORK // work, MIN_ROUNDS), usual.n_estimators)
    trees = BoostingLearner(rounds, usual.learning_rate * (usual.n_estimators / rounds) ** 0.5)

    def fit(learner: Learner) -> dict[str, Array]:
        tried = cross_validate(learner, rows, folds, seed)
        is_needed = with_refit and len(prepared.test)
        final = refit(learner, tried, labelled, seed) if is_needed else tried.ensemble
        validation = as_array(tried.ensemble.outputs(prepared.validation.x))
        return {"validation": validation, "test": as_array(final.outputs(prepared.test.x))}

    constant = Networks.constant(training)
    outputs = {"constant": {s: as_array(constant.outputs(getattr(prepared, s).x)) for s in SPLITS}}
    if classes > MAX_CLASSES:
        return References(outputs | {"linear": fit(LinearLearner())}, len(labelled))
    with run_in_background(lambda: fit(trees)) as boosting:
        outputs |= {"linear": fit(LinearLearner()), "boosting": boosting.result()}
    return References(outputs, len(labelled))
