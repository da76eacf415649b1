"""What people use on tables: boosting, a linear model and AutoGluon. Each returns predictions."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble, linear_model
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.own_data.splits import Split
from cmbrl.inputs.dataset import Array

BOOSTING = {"learning_rate": 0.05, "max_iter": 500, "early_stopping": True, "max_features": 0.5}


def predictions(model: Any, split: Split) -> Array:
    """Predict for the rows that were left out. A class that training lacked gets zero."""
    x = split.x[~split.seen]
    if split.classes is None:
        return model.predict(x)
    found = np.zeros((len(x), split.classes))
    found[:, model.classes_] = model.predict_proba(x)
    return found


def _columns(split: Split) -> tuple[list[str], list[str]]:
    """List the columns of categories and those of numbers, less the empty ones."""
    x = split.x[split.seen].dropna(axis=1, how="all")
    numbers = list(x.select_dtypes("number"))
    return list(x.columns.drop(numbers)), numbers


@threadpool_limits.wrap(1)
def _fitted(model: Any, split: Split) -> Array:
    return predictions(model.fit(split.x[split.seen], split.y[split.seen]), split)


def boosting(split: Split, seed: int) -> Array:
    """scikit-learn's HistGradientBoosting, with its own handling of categories and blanks."""
    categories, numbers = _columns(split)
    codes = OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=np.nan, max_categories=255
    )
    kind = "Regressor" if split.classes is None else "Classifier"
    trees = getattr(ensemble, f"HistGradientBoosting{kind}")(
        **BOOSTING, categorical_features=list(range(len(categories))) or None, random_state=seed
    )
    columns = make_column_transformer((codes, categories), ("passthrough", numbers))
    return _fitted(make_pipeline(columns, trees), split)


def dense_columns(split: Split) -> Any:
    """Make a transformer that gives indicators for categories, and filled, scaled numbers."""
    categories, numbers = _columns(split)
    filled = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    indicators = OneHotEncoder(handle_unknown="ignore", max_categories=100, sparse_output=False)
    return make_column_transformer((indicators, categories), (filled, numbers))


def linear(split: Split, seed: int) -> Array:
    """Ridge or logistic regression with a cross-validated penalty."""
    kind = KFold if split.classes is None else StratifiedKFold
    folds = kind(5, shuffle=True, random_state=seed)
    model = linear_model.RidgeCV(np.logspace(-3, 5, 17), cv=folds, scoring="neg_mean_squared_error")
    if split.classes is not None:
        model = linear_model.LogisticRegressionCV(
            Cs=np.logspace(-4, 2, 13), cv=folds, scoring="neg_log_loss", max_iter=500
        )
    return _fitted(make_pipeline(dense_columns(split), model), split)


def autogluon(split: Split, python: Path, seconds: float) -> Array:
    """Run AutoGluon's medium preset with another environment's Python."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        split.x.assign(y=split.y, seen=split.seen).to_csv(folder / "table.csv", index=False)
        script = Path(__file__).with_name("run_autogluon.py")
        arguments = [str(part) for part in (script, folder, split.classes or 0, seconds)]
        subprocess.run([str(python), "-P", *arguments], check=True)
        return pd.read_csv(folder / "predictions.csv").to_numpy()
