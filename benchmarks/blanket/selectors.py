"""This project's searches and the peers, behind one signature. Each runs on one thread."""

import time
import warnings
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.blanket.graphs import Case, f1
from cmbrl import MarkovBlanketSelector
from cmbrl.inputs.dataset import Array
from cmbrl.storage.records import Json
from cmbrl.utils.runtime import one_thread

Found = tuple[set[str], int | None]
"""The selected columns, and the number of tests if the selector counts them."""

LEVEL = 0.05
PC_DEPTH = 3
"""Without a bound on its conditioning sets, PC does not finish on the larger blankets."""


def _own(x: pd.DataFrame, y: Array, seed: int, params: Json) -> Found:
    selector = MarkovBlanketSelector(LEVEL, params=params, random_state=seed).fit(x, y)
    return set(selector.get_feature_names_out()), len(selector.tests_)


def _numbers(x: pd.DataFrame) -> pd.DataFrame:
    """Numbers standardised, and a category as indicators of 0 and 1, named `column=category`."""
    numbers = x.select_dtypes("number")
    table = x.assign(**(numbers - numbers.mean()) / numbers.std())
    return pd.get_dummies(table, prefix_sep="=", drop_first=True, dtype=float)


def _columns(names: list[str]) -> Found:
    return {name.partition("=")[0] for name in names}, None


def _hidimstat(x: pd.DataFrame, y: Array, seed: int) -> Found:
    """Its cross-validated conditional feature importance of an MLP, with its own test and rule."""
    from hidimstat import CFICV
    from sklearn.metrics import log_loss, mean_squared_error
    from sklearn.model_selection import KFold
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    table, discrete = _numbers(x), y.dtype.kind == "i"
    kind, method, loss = (
        (MLPClassifier, "predict_proba", log_loss)
        if discrete
        else (MLPRegressor, "predict", mean_squared_error)
    )
    model = kind(hidden_layer_sizes=(64, 64), early_stopping=True, random_state=seed)
    folds = KFold(5, shuffle=True, random_state=seed)
    importance = CFICV(model, folds, method=method, loss=loss, random_state=seed)
    importance.fit_importance(table.to_numpy(), y if discrete else (y - y.mean()) / y.std())
    return _columns(list(table.columns[importance.fdr_selection(LEVEL) != 0]))


def _pyimpetus(x: pd.DataFrame, y: Array, seed: int) -> Found:
    """With its own defaults."""
    from PyImpetus import PPIMBC, PPIMBR

    kind = PPIMBC if y.dtype.kind == "i" else PPIMBR
    selector = kind(p_val_thresh=LEVEL, random_state=seed, n_jobs=1, verbose=0)
    selector.fit(_numbers(x), y)
    return _columns(selector.MB)


def _pc(x: pd.DataFrame, y: Array, seed: int) -> Found:
    """The label's neighbours, and the other parents of its children."""
    from causallearn.search.ConstraintBased.PC import pc

    table = _numbers(x)
    data = np.column_stack([table, y])
    ends = pc(data, LEVEL, "fisherz", show_progress=False, max_k=PC_DEPTH).G.graph
    points_to = (ends == -1) & (ends.T == 1)
    members = (ends[-1] != 0) | points_to[:, points_to[-1]].any(1)
    return _columns(list(table.columns[members[:-1]]))


OWN: dict[str, Json] = {
    "cmbrl": {},
    "iamb": {"blanket.search": "iamb"},
    "entropy": {"blanket.test": "entropy"},
}
_PEERS = {"hidimstat": _hidimstat, "pyimpetus": _pyimpetus, "pc": _pc}
SELECTORS = (*OWN, *_PEERS)
PEERS = {
    "hidimstat": "hidimstat",
    "pyimpetus": "PyImpetus",
    "pc": "causallearn.search.ConstraintBased.PC",
}
"""Each with its module."""


def measure(selector: str, case: Case, seed: int, values: Mapping[str, Any]) -> Json:
    """The time is the processor's, so that other work on the machine does not count."""
    select = _PEERS.get(selector) or partial(_own, params={**OWN[selector], **values})
    if selector in PEERS:
        import_module(PEERS[selector])  # Nor does a peer's import.
    with one_thread(), warnings.catch_warnings(action="ignore"):
        started = time.process_time()
        found, tests = select(case.x, case.y, seed)
        seconds = time.process_time() - started
    figures = {"f1": f1(found, case.blanket), "selected": len(found), "seconds": seconds}
    return {**figures, "tests": tests, "tested": pd.get_dummies(case.x).shape[1]}
