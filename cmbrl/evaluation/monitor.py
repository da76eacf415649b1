"""The metrics.json of `cmbrl evaluate`: scores, drift and the audit's severe findings."""

import numpy as np
import pandas as pd
import torch

from cmbrl.audit.batch import TargetBatch
from cmbrl.audit.findings import audit
from cmbrl.evaluation.alarms import present_batches
from cmbrl.evaluation.labelled import ALL, Labelled, unscored
from cmbrl.evaluation.subgroups import (
    RARE,
    rows_by_value,
    scores_by,
    shareable_rows,
    subgroup_scores,
    with_rare,
)
from cmbrl.evaluation.summary import class_summary, goal_of
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.subgroups import EMPTY
from cmbrl.model.trained import Model
from cmbrl.storage.records import Json
from cmbrl.utils.privacy import MIN_PEOPLE, count_people

PRESENT = "present"
UNDATED = (EMPTY, RARE, with_rare(EMPTY))


def dated(parts: Json) -> Json:
    """Keep the parts of a column of batches that have a place in time."""
    return {name: own for name, own in parts.items() if name not in UNDATED}


def monitor(model: Model, new: TargetBatch, labelled: Labelled, by: pd.DataFrame) -> Json:
    """Describe all the rows, the parts of each column, and the `PRESENT` batches of the first.

    `by` is as `grouped` gives it. Subgroups of one of the model's inputs differ from training by
    design, and are not audited.
    """
    scorer, goal, level = labelled.scorer, goal_of(model), labelled.level
    origin, predicted = scorer.rows.origin.numpy(), (scorer, labelled.output, labelled.regions)
    readable = np.delete(np.arange(len(new.x)), list(new.reading.problems))
    inputs = {field.name for field in model.preprocessing.reader.fields}
    aim = {goal["name"]: goal["value"]} if goal else {}
    timed = [name for name in by if by[name].cat.ordered and len({*by[name]} - {EMPTY}) > 1]

    def described(scores: Json | None, rows: Array, audited: bool = True) -> Json:
        findings = _findings(model, new, np.intersect1d(rows, readable)) if audited else None
        return (scores or unscored() | {"drift": []}) | {
            "findings": findings,
            "given_rows": len(rows),
        }

    def together(rows: Array, scored: Array) -> Json:
        parts = {ALL: scored} if len(scored) else {}
        return described(subgroup_scores(*predicted, parts, level).get(ALL), rows)

    # The columns of batches go first, so that no other keeps their curves from being shared.
    columns = {name: by[name].iloc[origin] for name in dict.fromkeys([*timed, *by])}
    scores = scores_by(*predicted, columns, level, dict.fromkeys(timed, aim))
    pooled = {name: shareable_rows(values, scorer.group) for name, values in columns.items()}
    given = {name: _given_rows(by[name], pooled[name], labelled) for name in by}
    found: Json = {
        ALL: together(readable, np.arange(len(origin))),
        "by": {
            name: {
                value: described(scores[name].get(value), rows, name in timed or name not in inputs)
                for value, rows in parts.items()
            }
            for name, parts in given.items()
        },
        "batches": [name for name in timed if len(dated(given[name])) > 1],
    }
    splits = {ALL: scorer.rows}
    for name in found["batches"][:1]:
        batches = dated(found["by"][name])
        if len(present := present_batches(batches)) < len(batches):
            rows, scored = (
                np.concatenate([own[name].get(value, origin[:0]) for value in present])
                for own in (given, pooled)
            )
            found[PRESENT] = together(rows, scored) | {"since": present[0]}
            splits[PRESENT] = scorer.rows.take(torch.from_numpy(scored))
    return found | {
        "level": level,
        "threshold": model.threshold,
        "goal": goal,
        "data": {
            "rows": len(new.x),
            "adapted": bool(model.adaptation and any(s.taken for s in model.adaptation.decisions)),
            "positive_is_known": model.preprocessing.target.positive_is_known,
            "weighted": scorer.rows.weight is not None,
            **class_summary(model.preprocessing.target, splits),
        },
    }


def _given_rows(
    values: pd.Series, pooled: dict[str, Array], labelled: Labelled
) -> dict[str, Array]:
    """List the rows of each part that is shown. A value with too few labels is still audited."""
    found = {}
    for value, rows in rows_by_value(values).items():
        if count_people(labelled.person[rows]) >= MIN_PEOPLE:
            found[with_rare(str(value)) if with_rare(str(value)) in pooled else str(value)] = rows
    if RARE in pooled:
        found[RARE] = labelled.scorer.rows.origin.numpy()[pooled[RARE]]
    return found


def _findings(model: Model, new: TargetBatch, rows: Array) -> list[Json] | None:
    """They quote no cell, since they go to MLflow. None if the model cannot audit."""
    if model.expectations is None:
        return None
    problems = audit(model, new.take(rows), severe_only=True)
    return [{"column": problem.column, "problem": problem.fault.problem} for problem in problems]
