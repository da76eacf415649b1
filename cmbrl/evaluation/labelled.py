"""Score a trained model on new labelled rows, as a whole and by subgroup or batch."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cmbrl.adaptation.threshold import check_share
from cmbrl.errors import InputError
from cmbrl.evaluation.scores import Scorer
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.splits import group_numbers
from cmbrl.model.trained import Model
from cmbrl.storage.records import Json
from cmbrl.utils.outputs import as_array
from cmbrl.utils.rows import Rows

ALL = "all"


@dataclass(frozen=True)
class Labelled:
    """The rows that can be scored, with the model's outputs and its intervals or sets."""

    scorer: Scorer
    output: Array
    regions: Array | None
    level: float
    person: Array
    """Of all the given rows, scored or not."""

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
        """`y` is encoded. Rows without a label, or of weight 0, are not scored."""
        check_share("level", 0 if level is None else level)
        target, person = model.preprocessing.target, group_numbers(groups, len(y))
        origin = torch.from_numpy(~np.isnan(y) & (weight is None or weight > 0)).nonzero()[:, 0]
        if not len(origin):
            raise InputError("No row has a label, so there is nothing to score.")
        labels = torch.from_numpy(y)[origin]
        rows = Rows(
            x[origin],
            labels if target.classes is None else labels.long(),
            torch.zeros_like(origin),
            torch.tensor(person)[origin],
            origin,
            target.classes,
            [ALL],
            weight=None if weight is None else torch.tensor(weight / weight.mean())[origin],
        )
        output, regions = model.outputs_and_regions(rows.x, device, level)
        return cls(Scorer(rows, target, model.threshold), as_array(output), regions, level, person)

    def among(self, rows: Array) -> Array:
        """Find those of the given rows that are scored, among the scored ones."""
        return np.isin(self.scorer.rows.origin.numpy(), rows).nonzero()[0]

    def scores(self, rows: Array) -> Json:
        if not len(scored := self.among(rows)):
            return unscored()
        return self.scorer.part(self.output, scored, self.regions)


def unscored() -> Json:
    return {"rows": 0, "groups": 0, "intervals": {}}


def as_table(scores: list[tuple[object, Json]]) -> pd.DataFrame:
    """Give each a row, with the ends of a metric's 95% interval as NAME_low and NAME_high."""
    metrics = list(scores[0][1]["intervals"])
    ends = [f"{metric}_{end}" for metric in metrics for end in ("low", "high")]
    rows = [
        [own["rows"], *map(own.get, metrics)]
        + [end for metric in metrics for end in own["intervals"].get(metric) or [None, None]]
        for _, own in scores
    ]
    index = pd.Index([name for name, _ in scores], dtype=object, tupleize_cols=False)
    return pd.DataFrame(rows, index, ["rows", *metrics, *ends], float).astype({"rows": int})
