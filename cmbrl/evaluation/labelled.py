"""Score a trained model on new labelled rows, as a whole and by subgroup or batch."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from torch import Tensor

from cmbrl.adaptation.threshold import check_share
from cmbrl.errors import InputError
from cmbrl.evaluation.scores import Predictions
from cmbrl.inputs.dataset import Array, group_numbers
from cmbrl.model.trained import Model
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import as_array

ALL = "all"


@dataclass(frozen=True)
class Labelled:
    """The rows that can be scored, with the model's outputs and its intervals or sets."""

    predictions: Predictions
    origin: Array
    """Their positions among the given rows."""
    level: float
    person: Array
    """The group of each given row, scored or not."""

    @classmethod
    def of(
        cls,
        model: Model,
        x: Tensor,
        y: Array,
        groups: Array | None,
        weight: Array | None,
        level: float,
        device: str,
    ) -> Self:
        """Predict the rows that have a label and a weight above 0. `y` is already encoded."""
        check_share("level", 0 if level is None else level)
        target, person = model.preprocessing.target, group_numbers(groups, len(y))
        weight = np.ones(len(y)) if weight is None else weight
        if not len(rows := np.flatnonzero(~np.isnan(y) & (weight > 0))):
            raise InputError("No row has a label, so there is nothing to score.")
        labels = y[rows].astype(float if target.classes is None else int)
        output, regions = model.outputs_and_regions(x[rows], device, level)
        observed = labels, person[rows], target.std, weight[rows] / weight.mean()
        predictions = Predictions(as_array(output), *observed, model.threshold, regions=regions)
        return cls(predictions, rows, level, person)

    def scores(self, rows: Array) -> Json:
        """Score those of the given rows that have a label."""
        return self.predictions.take(np.isin(self.origin, rows)).scores()


def as_table(scores: list[tuple[object, Json]]) -> pd.DataFrame:
    """Make a table with a row for each set of scores, and intervals as NAME_low and NAME_high."""
    metrics = list(scores[0][1]["intervals"])
    ends = [f"{metric}_{end}" for metric in metrics for end in ("low", "high")]
    rows = [
        [own["rows"], *map(own.get, metrics)]
        + [end for metric in metrics for end in own["intervals"].get(metric) or [None, None]]
        for _, own in scores
    ]
    index = pd.Index([name for name, _ in scores], dtype=object, tupleize_cols=False)
    return pd.DataFrame(rows, index, ["rows", *metrics, *ends], float).astype({"rows": int})
