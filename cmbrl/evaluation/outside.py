"""Examine another model by its predictions: what they rely on, and where they are weak."""

from dataclasses import asdict, dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from cmbrl.concepts.outside import OutsideConcepts
from cmbrl.concepts.reliance import ConceptShare, unexplained
from cmbrl.errors import InputError, listing
from cmbrl.evaluation.invariance import Invariance, invariance_of
from cmbrl.evaluation.scores import Predictions
from cmbrl.evaluation.subgroups import local_partitions
from cmbrl.evaluation.weak_groups import Split, WeakGroups
from cmbrl.inputs.dataset import Array, Dataset
from cmbrl.inputs.predictions import NAME_CLASSES, Predicted
from cmbrl.inputs.roles import subgroups_in
from cmbrl.inputs.target import Target, class_numbers
from cmbrl.params.concepts import Property
from cmbrl.params.schema import Params
from cmbrl.shortcuts.nuisance import SAME
from cmbrl.storage.records import Json
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.rows import Rows

LEADING = 5
"""So many of each model's first concepts get groups."""
MIN_ROWS = 4 * MIN_PEOPLE
SCORES = ("accuracy", "balanced_accuracy", "auroc", "brier", "mae", "rmse", "r2")
OF_PROBABILITIES = ("auroc", "brier")


@dataclass(frozen=True)
class Examined:
    metrics: Json
    rows: Rows
    """With the outputs as x."""
    concepts: OutsideConcepts
    groups: WeakGroups | None
    invariance: Invariance | None

    @classmethod
    def of(
        cls, dataset: Dataset, attributes: pd.DataFrame, models: list[Predicted], params: Params
    ) -> Self:
        """Examine the first model, beside any earlier one. All have the rows of the data set."""
        if len(dataset.y) < MIN_ROWS:
            raise InputError(
                f"It takes {MIN_ROWS} rows to examine, and there are {len(dataset.y)}."
            )
        predicted = models[0]
        models = [predicted, *(_aligned(earlier, predicted) for earlier in models[1:])]
        if any((own.output == own.output[0]).all() for own in models):
            raise InputError("The predictions are the same in every row, so they rely on nothing.")
        rows = [own.as_rows(dataset) for own in models]
        classes = predicted.classes and list(map(str, predicted.classes))
        metrics: Json = {"rows": len(dataset.y), "classes": classes, "scores": None, "groups": []}
        scored, groups = [], None
        if predicted.y is not None:
            _refuse_copies(attributes, predicted)
            scored = [_scored(*pair, params) for pair in zip(models, rows, strict=True)]
            metrics |= _overall(scored, any(own.is_hard for own in models))

        categories = subgroups_in(attributes, list(attributes), params.data.categorical)
        concepts = OutsideConcepts.of(dataset, categories, params)
        found = [concepts.reliance_of(own, classes) for own in rows]
        if concepts.measured.concepts and not found[0] and not _has_skill(metrics["scores"]):
            raise InputError(
                "The predictions follow nothing that was measured in these rows. They may be in "
                "another order than the rows, or the rows may be too few to tell."
            )
        metrics |= _reliance(found[0])
        for earlier in found[1:]:
            metrics["baseline"] = metrics.get("baseline", {}) | _reliance(earlier)
        if scored:
            groups = WeakGroups(scored[0], classes, _splits(concepts, found))
            metrics["groups"] = groups.scores(*scored[1:])
        metrics["notes"] = [*dataset.notes, *concepts.notes]
        invariance = invariance_of(rows[0]) if scored and len(rows[0].domains) > 1 else None
        metrics["invariance"] = invariance and {
            "p_value": invariance.p_value,
            "differs": bool(invariance.p_value < params.predictor.check_level),
        }
        return cls(metrics, rows[0], concepts, groups, invariance)

    def shareable(self) -> Json:
        """Leave out of the metrics the notes, and groups whose scores could expose a few people."""
        if self.groups is None:
            return self.metrics | {"notes": []}
        local = local_partitions(dict(self.groups.partitions()), [], self.rows.group.numpy())
        groups = [own for own in self.metrics["groups"] if own["nuisance"] not in local]
        return self.metrics | {"notes": [], "groups": groups}


def with_baseline_shares(metrics: Json) -> list[tuple[Json, float]]:
    """List each concept of either model, with the model's share in it and the baseline's beside."""
    earlier, own = (
        {concept["nuisance"]: concept for concept in found["reliance"]}
        for found in (metrics["baseline"], metrics)
    )
    own |= {key: concept | {"share": 0.0} for key, concept in earlier.items() if key not in own}
    return [(own[key], earlier[key]["share"] if key in earlier else 0.0) for key in own]


def _aligned(baseline: Predicted, predicted: Predicted) -> Predicted:
    """Put the earlier model's classes in the order of the other's."""
    own, other = baseline.classes or [], predicted.classes or []
    if len(own) != len(other):
        kinds = [listing(classes) if classes else "numbers" for classes in (own, other)]
        raise InputError(f"One model predicts {kinds[0]}, and the other {kinds[1]}.")
    if not own:
        return baseline
    output = baseline.output[:, class_numbers(other, own)]
    return replace(baseline, output=output, y=predicted.y, classes=other)


def _scored(predicted: Predicted, rows: Rows, params: Params) -> Predictions:
    """Pair the outputs with the labels. A guess at the columns' classes must not look reversed."""
    target, threshold = Target(predicted.classes), params.evaluation.threshold
    if threshold is not None and rows.classes != 2:
        raise InputError("A threshold needs a model of two classes.")
    if not rows.classes and params.data.task != "regression" and len(rows.y.unique()) == 2:
        raise InputError(
            "y has two classes, so prediction must hold probabilities or classes. Turn logits into "
            "probabilities or, if y is a quantity, set data.task to regression."
        )
    found = Predictions.of(rows, rows.x, target, threshold)
    auroc = found.estimates.get("auroc") if predicted.is_guess else None
    if auroc and (auroc.interval(found.group) or [0, 1])[1] < 0.5:
        raise InputError(
            f"If the probabilities are those of {listing(predicted.classes or [])} in that order, "
            f"they run against the labels, with an AUROC of {auroc.value:.2f}. {NAME_CLASSES} "
            "For one column, --positive or data.positive names its class."
        )
    return found


def _overall(scored: list[Predictions], is_hard: bool) -> Json:
    """Score all the rows. With two models, also give the earlier one's and the difference."""

    def chosen(scores: Json) -> Json:
        names = [n for n in SCORES if n in scores and not (is_hard and n in OF_PROBABILITIES)]
        intervals = {name: scores["intervals"][name] for name in names}
        return {name: scores[name] for name in names} | {"intervals": intervals}

    found = {"scores": chosen(scored[0].scores())}
    for earlier in scored[1:]:
        found["baseline"] = {"scores": chosen(earlier.scores())}
        found["difference"] = chosen(scored[0].differences(earlier) or {})
    return found


def _has_skill(scores: Json | None) -> bool:
    """Whether the predictions follow the labels, one way or the other."""
    if scores is None or "r2" in scores:
        return bool(scores and (scores["r2"] or 0) > 0)
    low, high = (
        scores["intervals"].get("auroc") or scores["intervals"]["balanced_accuracy"] or (0, 1)
    )
    return not low <= 0.5 <= high


def _reliance(found: list[ConceptShare]) -> Json:
    return {"reliance": list(map(asdict, found)), "reliance_unexplained": unexplained(found)}


def _splits(concepts: OutsideConcepts, found: list[list[ConceptShare]]) -> list[Split]:
    """Cut the rows by each attribute, by the domain, and by the models' leading concepts."""
    named = [(name, "attribute", name) for name in concepts.attributes]
    named.append(("domain", "domain", str(Property("domain"))))
    named += [(own.name, own.kind, own.nuisance) for first in found for own in first[:LEADING]]
    return [Split(*own, concepts.values_of(*own)) for own in dict.fromkeys(named)]


def _refuse_copies(attributes: pd.DataFrame, predicted: Predicted) -> None:
    assert predicted.y is not None
    y = predicted.y.numpy()
    for name, cells in attributes.items():
        known = cells.notna().to_numpy()
        if known.any() and _repeats(cells[known], y[known], bool(predicted.classes)):
            raise InputError(
                f"The attribute {name!r} repeats the label, so nothing tells the two apart. Name "
                "what goes with the label only in some rows."
            )


def _repeats(cells: pd.Series, y: Array, has_classes: bool) -> bool:
    """Whether an attribute and the label are the same but for their spelling or unit."""
    if not has_classes:
        numbers = pd.to_numeric(cells, errors="coerce").astype(float).reset_index(drop=True)
        return bool(numbers.nunique() > 1 and numbers.corr(pd.Series(y)) ** 2 > SAME)
    counts = pd.DataFrame({"value": pd.factorize(cells)[0], "y": y}).value_counts()
    ways = [counts.groupby(level).max() for level in ("value", "y")]
    return all(len(own) > 1 and own.sum() > np.sqrt(SAME) * len(y) for own in ways)
