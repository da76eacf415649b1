"""Any scikit-learn estimator as a learner. A copy of it is fitted for each split."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cmbrl.errors import InputError
from cmbrl.learners.base import Ensemble, Fit, Learner
from cmbrl.nn.likelihoods import log_probabilities, prediction_loss
from cmbrl.storage.records import Json, Trust, dump_object, load_object
from cmbrl.utils.folds import Splits, resampled
from cmbrl.utils.plugins import one_line
from cmbrl.utils.progress import progress
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import derive_seed

SCALES = torch.logspace(-1, 2, 73).tolist()


@dataclass(frozen=True)
class Estimators(Ensemble):
    """Stored with skops. Probabilities are averaged."""

    template: Any
    """The estimator as the user gave it, unfitted."""
    models: list[Any]
    """None for a fold that had one class."""
    seen: list[list[int]]
    """The classes of each fold."""
    classes: int | None
    scale: float = 1.0
    """Turns the values of a `decision_function` into logits."""

    def outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        if not len(z):
            return z.new_zeros(0, self.classes or 1)
        members = range(len(self.models)) if fold is None else [fold]
        mean = torch.stack([self.expected(member, z) for member in members]).mean(0)
        return (mean if self.classes is None else log_probabilities(mean)).float()

    def expected(self, member: int, z: Tensor) -> Tensor:
        """Give one model's number, or its probability of each class."""
        model, x = self.models[member], z.double().cpu().numpy()
        if self.classes is None:
            return _checked(model, model.predict(x), (len(x), 1))
        found, seen = torch.zeros(len(x), self.classes, dtype=torch.float64), self.seen[member]
        if model is None:
            found[:, seen] = 1
        elif hasattr(model, "predict_proba"):
            found[:, seen] = _checked(model, model.predict_proba(x), (len(x), len(seen)))
        else:
            found[:, seen] = (self.scale * self.decisions(member, z)).softmax(1)
        return found

    def decisions(self, member: int, z: Tensor) -> Tensor:
        model, count = self.models[member], len(self.seen[member])
        values = model.decision_function(z.double().cpu().numpy())
        found = _checked(model, values, (len(z), count - (count == 2)))
        return torch.cat([0 * found, found], 1) if count == 2 else found

    def pack(self, stem: Path) -> tuple[Json, dict[str, Tensor]]:
        what = f"The learner {type(self.template).__name__}"
        stem.with_suffix(".skops").write_bytes(dump_object([self.template, *self.models], what))
        return {"seen": self.seen, "classes": self.classes, "scale": self.scale}, {}

    @classmethod
    def unpack(cls, stem: Path, fields: Json, tensors: Mapping[str, Tensor], trust: Trust) -> Self:
        template, *models = load_object(stem.with_suffix(".skops"), trust)
        return cls(template, models, **fields)


def _checked(model: Any, values: Any, shape: tuple[int, int]) -> Tensor:
    found = torch.tensor(np.asarray(values, dtype=float))
    if found.numel() != shape[0] * shape[1] or not found.isfinite().all():
        raise InputError(
            f"The learner {type(model).__name__} must give finite numbers of the shape {shape}, "
            f"and gave the shape {tuple(found.shape)} with {int((~found.isfinite()).sum())} others."
        )
    return found.reshape(shape)


class WrappedLearner(Learner):
    """Its `fit` gets `domains` and `sample_weight` if it names them as arguments.

    Without `sample_weight`, weighted rows are resampled.
    """

    def __init__(self, estimator: Any, task: str) -> None:
        from sklearn.utils.validation import has_fit_parameter

        self.estimator, self.name, self.task = estimator, type(estimator).__name__, task
        # A meta-estimator, such as a stack, may show its class's methods only once it is fitted.
        self._check_methods(estimator, type(estimator))
        if task == "regression" and hasattr(estimator, "predict_proba"):
            raise InputError(
                f"The learner {self.name} is a classifier, and the task is regression."
            )
        self.needs_domains = bool(has_fit_parameter(estimator, "domains"))
        self.weight_argument, self.scale = _weight_argument(estimator), 1.0

    def fit(self, rows: Rows, splits: Splits, seed: int) -> Fit:
        parts, weights = splits.training, rows.weight
        if weights is not None and not self.weight_argument:
            parts = [resampled(part, weights[part], len(part)) for part in parts]
        models, seen = [], []
        for member, part in enumerate(progress(parts, self.name, "model")):
            y, classes = rows.y[part].cpu().numpy(), np.zeros(0, int)
            if rows.classes is not None:  # Some estimators need classes numbered without a gap.
                classes, y = np.unique(y, return_inverse=True)
            extras = {}
            if self.needs_domains:
                extras["domains"] = np.array(rows.domains)[rows.u[part].cpu().numpy()]
            if weights is not None and self.weight_argument:
                extras[self.weight_argument] = weights[part].double().cpu().numpy()
            x, state = rows.x[part].double().cpu().numpy(), derive_seed(seed, self.name, member)
            models.append(None if len(classes) == 1 else self._fit_one(x, y, extras, state % 2**31))
            seen.append(classes.tolist())
        ensemble = Estimators(self._copy(), models, seen, rows.classes, self.scale)
        has_probabilities = any(hasattr(model, "predict_proba") for model in models)
        if rows.classes and splits.held_out and not has_probabilities:
            ensemble = _scaled(ensemble, rows, splits)
        return Fit(ensemble, [])

    def fixed_at(self, fit: Fit, growth: float = 1.0) -> Self:
        fixed = copy.copy(self)
        fixed.scale = getattr(fit.ensemble, "scale", self.scale)
        return fixed

    def _check_methods(self, *owners: Any) -> None:
        is_regression = self.task == "regression"
        needed = ["predict"] if is_regression else ["predict_proba", "decision_function"]
        for methods in (["fit"], needed):
            if not any(hasattr(owner, method) for owner in owners for method in methods):
                raise InputError(
                    f"The learner {self.name} has no method {' or '.join(methods)}, "
                    f"which {self.task} needs."
                )

    def _copy(self) -> Any:
        from sklearn.base import clone

        return clone(self.estimator, safe=False)

    def _fit_one(self, x: Any, y: Any, extras: Mapping[str, Any], seed: int) -> Any:
        from sklearn import config_context
        from sklearn.pipeline import Pipeline

        model = self._copy()
        given = model.get_params() if hasattr(model, "get_params") else {}
        unseeded = [k for k, value in given.items() if k.endswith("random_state") and value is None]
        if unseeded:
            model.set_params(**dict.fromkeys(unseeded, seed))
        # Without routing, a meta-estimator passes the weights on though no part requested them.
        # A user's own `fit` may rely on the routing, and keeps it.
        is_sklearn = isinstance(model, Pipeline) or model.fit.__module__.startswith("sklearn.")
        routing = False if is_sklearn and self.weight_argument in extras else None
        try:
            with config_context(enable_metadata_routing=routing):
                model.fit(x, y, **extras)
        except Exception as error:
            raise InputError(f"The learner {self.name} failed: {one_line(error)}.") from error
        self._check_methods(model)
        return model


def _weight_argument(estimator: Any) -> str | None:
    """Name the argument of `fit` that takes weights. A pipeline hands them to its last step."""
    from sklearn.pipeline import Pipeline
    from sklearn.utils.validation import has_fit_parameter

    if isinstance(estimator, Pipeline):
        step, last = estimator.steps[-1]
        return (argument := _weight_argument(last)) and f"{step}__{argument}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def _scaled(ensemble: Estimators, rows: Rows, folds: Splits) -> Estimators:
    """Choose the scale of the decision values by held-out loss (temperature scaling)."""
    whole = [k for k, seen in enumerate(ensemble.seen) if len(seen) == rows.classes]
    if not whole:
        return ensemble
    values = torch.cat([ensemble.decisions(k, rows.x[folds.held_out[k]]) for k in whole])
    held_out = torch.cat([folds.held_out[k] for k in whole])
    y = rows.y[held_out].cpu()
    weight = 1 if rows.weight is None else rows.weight[held_out].cpu()
    best = min(SCALES, key=lambda scale: float((weight * prediction_loss(scale * values, y)).sum()))
    return replace(ensemble, scale=best)
