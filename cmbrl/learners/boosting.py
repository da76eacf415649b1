"""The boosting learner: gradient-boosted trees, by CatBoost. docs/method.md says why that one."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from threading import Lock
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from cmbrl.errors import InputError
from cmbrl.learners.base import Ensemble, Fit, Learner, Networks
from cmbrl.nn.training import best_step
from cmbrl.storage.records import Json, Trust
from cmbrl.utils.folds import Splits
from cmbrl.utils.plugins import one_line
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.progress import progress
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import derive_seed

PATIENCE_ROUNDS = 30
COLUMNS_PER_SPLIT = 32
CURVE_POINTS = 50
VARYING = ("model_guid", "train_finish_time", "training")
"""CatBoost's notes that would make two files of the same trees differ."""
_ONE_FIT = Lock()
"""CatBoost has one interrupt handler for the whole process, and each fit clears it as it ends.
Another fit that is about to call it then crashes Python. Its own threads are no way out, since
their number changes the trees on large data."""


@dataclass(frozen=True)
class Trees(Ensemble):
    """CatBoost's models. They are stored in its own format, which holds no code."""

    models: list[Any]
    classes: int | None

    def outputs(self, z: Tensor, fold: int | None = None) -> Tensor:
        if not len(z):
            return torch.zeros(0, self.classes or 1)
        models, x = self.models if fold is None else [self.models[fold]], z.cpu().numpy()
        raw = np.stack([model.predict(x, "RawFormulaVal", thread_count=1) for model in models])
        values = torch.from_numpy(raw).float().view(len(models), len(z), -1)
        if self.classes == 2:  # CatBoost gives the log-odds.
            values = torch.cat([-values / 2, values / 2], 2)
        return values.mean(0)

    def pack(self, stem: Path) -> tuple[Json, dict[str, Tensor]]:
        from catboost import CatBoostError

        for number, model in enumerate(self.models):
            metadata = model.get_metadata()
            for key in set(metadata).intersection(VARYING):
                del metadata[key]
            try:
                model.save_model(f"{stem}-{number}.cbm")
            except CatBoostError as error:
                raise OSError(f"Cannot write the trees: {one_line(error)}") from None
        return {"models": len(self.models), "classes": self.classes}, {}

    @classmethod
    def unpack(cls, stem: Path, fields: Json, tensors: Mapping[str, Tensor], trust: Trust) -> Self:
        from catboost import CatBoost

        paths = [f"{stem}-{number}.cbm" for number in range(fields["models"])]
        return cls([CatBoost().load_model(path) for path in paths], fields["classes"])


@dataclass
class BoostingLearner(Learner):
    """Boosts until the held-out loss stops falling. The options have CatBoost's meanings."""

    name = "boosting"
    stop_together: ClassVar[bool] = False
    """Whether all the models end at the round with the lowest mean held-out loss."""
    n_estimators: int = 1_000
    learning_rate: float = 0.08
    max_depth: int = 6
    reg_lambda: float = 3.0
    max_bin: int = 64

    def settings(self, rows: Rows) -> dict[str, Any]:
        """List CatBoost's settings for these rows."""
        columns = rows.x.shape[1]
        return asdict(self) | {
            "loss_function": {None: "RMSE", 2: "Logloss"}.get(rows.classes, "MultiClass"),
            "colsample_bylevel": min(COLUMNS_PER_SPLIT / columns, 1.0 if columns < 4 else 0.5),
            "early_stopping_rounds": PATIENCE_ROUNDS,
            "allow_const_label": True,
            "allow_writing_files": False,
            "logging_level": "Silent",
            "thread_count": 1,
        }

    def fit(self, rows: Rows, splits: Splits, seed: int) -> Fit:
        from catboost import CatBoost, CatBoostError

        if any((rows.x[part] == rows.x[part[0]]).all() for part in splits.training):
            return Fit(Networks.constant(rows), [])  # CatBoost refuses such rows.
        settings = self.settings(rows)
        loss = settings["loss_function"]
        settings["boost_from_average"] = loss != "MultiClass"
        settings["use_best_model"] = bool(splits.held_out) and not self.stop_together
        models = []
        for member, part in enumerate(progress(splits.training, "Boosting", "model")):
            training = _pool(rows, part)
            held_out = _pool(rows, splits.held_out[member]) if splits.held_out else None
            own = {"random_seed": derive_seed(seed, "trees", member) % 2**31}
            try:
                # The trees store the bins' borders, so a bin should hold several people.
                own["max_bin"] = min(self.max_bin, len(rows.group[part].unique()) // MIN_PEOPLE + 1)
                with _ONE_FIT:
                    models.append(CatBoost(settings | own).fit(training, eval_set=held_out))
            except (CatBoostError, TypeError, ValueError) as error:
                message = f"Boosting with {asdict(self)} failed: {one_line(error)}."
                raise InputError(message) from None
        if not splits.held_out:
            return Fit(Trees(models, rows.classes), [])
        curves = [model.evals_result_["validation"][loss] for model in models]
        # A model that stopped early keeps its last loss.
        padded = [np.pad(own, (0, max(map(len, curves)) - len(own)), "edge") for own in curves]
        losses = np.average(padded, 0, [len(part) for part in splits.held_out])
        best = int(losses.argmin())
        if self.stop_together:
            for model in models:
                model.shrink(min(best + 1, model.tree_count_))
        shown = sorted({best, *range(0, len(losses), max(len(losses) // CURVE_POINTS, 1))})
        curve = [{"step": step + 1, "held_out_loss": float(losses[step])} for step in shown]
        return Fit(Trees(models, rows.classes), curve)

    def fixed_at(self, fit: Fit, growth: float = 1.0) -> Self:
        if not fit.curve:
            return self
        rounds = round(best_step(fit.curve) * max(growth, 1) ** 0.5)
        return replace(self, n_estimators=min(rounds, self.n_estimators))


def _pool(rows: Rows, part: Tensor) -> Any:
    """Pack some rows for CatBoost. A class that they lack gets one row of almost no weight."""
    from catboost import Pool

    y = rows.y[part].cpu().numpy()
    absent = np.setdiff1d(np.arange(rows.classes or 0), y)
    weight = np.ones(len(y)) if rows.weight is None else rows.weight[part].cpu().numpy()
    weight = weight / weight.mean()  # The penalty on the leaves counts in rows.
    part = torch.cat([part, part[:1].repeat(len(absent))])
    return Pool(
        rows.x[part].cpu().numpy(),
        np.concatenate([y, absent]),
        weight=np.concatenate([weight, np.full(len(absent), 1e-9)]),
        thread_count=1,
    )
