"""Score the groups of label and concept, and say which do worse than they should.

A group is *worse* if its whole interval lies on the bad side of its expected score. The intervals
hold for all the groups at once (Bonferroni's correction), so 5% of models without a weak group get
a false alarm at most.

An attribute should not matter, so its groups are expected to score as their whole class does. But
every real sign of the label has hard groups, such as ill patients with a normal test. So a concept
of the inputs is expected to score no better than the model's own calibrated probabilities foresee.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from sklearn.isotonic import IsotonicRegression

from cmbrl.evaluation.intervals import ALPHA, Estimate, Interval
from cmbrl.evaluation.scores import Parts, Predictions
from cmbrl.evaluation.subgroups import shareable_rows
from cmbrl.inputs.dataset import Array
from cmbrl.storage.records import Json
from cmbrl.utils.groups import Design
from cmbrl.utils.outputs import expected
from cmbrl.utils.privacy import too_small

GIVEN = ("attribute", "domain")
"""The kinds of concept that the model was not given."""
CALIBRATION_ROWS = 20_000


class _Group(NamedTuple):
    value: str
    label: int | None
    """None for the rows of every label."""
    rows: Array
    with_value: Array
    """The rows that have the value, whatever their label."""


@dataclass(frozen=True)
class Split:
    """A concept, and each row's value of it. NaN where it was not measured."""

    name: str
    kind: str
    nuisance: str
    values: pd.Series


class WeakGroups:
    def __init__(
        self, model: Predictions, classes: Sequence[str] | None, splits: Sequence[Split]
    ) -> None:
        self.model, self.classes = model, classes
        self.labels = classes or ["low", "high"]
        self.y = model.y if classes else (model.y > np.median(model.y)).astype(int)
        self.splits = [(split, list(self._groups(split))) for split in splits]
        self._chance_of = cache(self._calibrated)

    def _groups(self, split: Split) -> Iterator[_Group]:
        """List a concept's groups that hold enough people to be shown."""
        known, person = np.flatnonzero(split.values.notna()), self.model.group
        values = shareable_rows(split.values.iloc[known], person[known])
        if len(values) < 2:
            return
        for value, among in values.items():
            rows = known[among]
            if split.kind in GIVEN or not self.classes:
                yield _Group(value, None, rows, rows)
            if split.kind in GIVEN or self.classes:
                parts = {int(k): rows[self.y[rows] == k] for k in np.unique(self.y[rows])}
                for label in sorted(parts.keys() - too_small(parts, person)):
                    yield _Group(value, label, parts[label], rows)

    def partitions(self) -> Iterator[tuple[str, Parts]]:
        """Give each concept's finest groups, and the rest of the rows."""
        for split, groups in self.splits:
            finest = sorted(groups, key=lambda group: group.label is not None)
            parts = {str(number): group.rows for number, group in enumerate(finest, 1)}
            yield split.nuisance, {"rest": np.arange(len(self.y))} | parts

    def scores(self, baseline: Predictions | None = None) -> list[Json]:
        """List every group, the worst first. With a `baseline`, add the paired differences."""
        model, found = self.model, []
        own, other = self._row_scores(model), self._row_scores(baseline or model)
        alpha = ALPHA / max(sum(len(groups) for _, groups in self.splits), 1)
        for split, groups in self.splits:
            known = split.values.notna().to_numpy()
            overall = np.average(own, weights=(weight := model.weight * known))
            usual = np.bincount(self.y, weight * own) / np.bincount(self.y, weight).clip(1e-300)
            for group in groups:
                rows, aim = (
                    group.rows,
                    float(overall if group.label is None else usual[group.label]),
                )
                if self.classes and split.kind not in GIVEN:
                    aim = min(aim, self._foreseen(group))
                design = Design(model.group[rows], model.weight[rows])
                score, (low, high) = self._estimate(own[rows], design, alpha)
                entry = {
                    "concept": split.name,
                    "kind": split.kind,
                    "nuisance": split.nuisance,
                    "value": group.value,
                    "label": None if group.label is None else self.labels[group.label],
                    "rows": len(rows),
                    **{"score": score, "low": low, "high": high, "expected": aim},
                    "worse": bool(high < aim if self.classes else low > aim),
                }
                if baseline:
                    entry |= self._paired(own[rows], other[rows], design, alpha)
                found.append(entry)
        return sorted(found, key=lambda entry: entry["score"] * (1 if self.classes else -1))

    def _row_scores(self, model: Predictions) -> Array:
        """Say whether each answer is right, or for a number give the size of its error."""
        if self.classes:
            return (model.answers() == model.y).astype(float)
        return np.abs(model.output[:, 0] - model.y)

    def _estimate(self, values: Array, design: Design, alpha: float) -> tuple[float, Interval]:
        """Give a mean and its interval. That of a share is Clopper and Pearson's, which is exact.

        It counts the effective number of rows (Korn and Graubard).
        """
        mean = Estimate.mean(values, "positive", weight=design.weight)
        if not self.classes:
            return mean.value, mean.interval(design.index, alpha) or [mean.value] * 2
        size = design.effective_size(design.correlation(values[:, None]))
        right, wrong = size * mean.value, size * (1 - mean.value)
        low = special.betaincinv(right, wrong + 1, alpha / 2) if right > 0 else 0
        high = special.betaincinv(right + 1, wrong, 1 - alpha / 2) if wrong > 0 else 1
        return mean.value, [float(low), float(high)]

    def _foreseen(self, group: _Group) -> float:
        """Give the accuracy that the group would have with only the errors that are foreseen."""
        (chance, is_answer), weight = self._chance_of(group.label), self.model.weight
        right = weight[group.rows] @ is_answer[group.rows]
        wrong = weight[group.with_value] @ (chance * ~is_answer)[group.with_value]
        return float(right / max(right + wrong, 1e-300))

    def _calibrated(self, label: int) -> tuple[Array, Array]:
        """Give each row's chance of a class, by isotonic regression, and whether it is answered."""
        model, some = self.model, slice(None, None, len(self.y) // CALIBRATION_ROWS + 1)
        p = expected(model.output)[:, label]
        fit = IsotonicRegression(out_of_bounds="clip")
        fit.fit(p[some], model.y[some] == label, model.weight[some])
        return fit.predict(p), model.answers() == label

    def _paired(self, own: Array, other: Array, design: Design, alpha: float) -> Json:
        difference = Estimate.mean(own - other, "any", weight=design.weight)
        ends, limit = difference.interval(design.index, alpha), 1 if self.classes else np.inf
        low, high = np.clip(ends, -limit, limit).tolist() if ends else (None, None)
        found = {"difference": difference.value, "difference_low": low, "difference_high": high}
        return {"baseline": float(np.average(other, weights=design.weight)), **found}
