"""The content of `cmbrl evaluate`'s metrics.json, and the alarms that it raises over time."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from cmbrl.audit.findings import audit
from cmbrl.audit.new_rows import NewRows
from cmbrl.evaluation import subgroups
from cmbrl.evaluation.labelled import ALL, Labelled
from cmbrl.evaluation.scores import Parts
from cmbrl.evaluation.subgroups import RARE, rows_by_value, with_rare
from cmbrl.evaluation.summary import class_summary, goal_of
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.roles import MISSING_SUBGROUP
from cmbrl.model.trained import Model
from cmbrl.storage.records import Json
from cmbrl.utils.privacy import MIN_PEOPLE, count_people

PRESENT = "present"
"""The key of the latest batches' scores, if an alarm began or ended after the first batch."""
ROWS_TO_CLEAR = 100


def monitor(model: Model, new: NewRows, labelled: Labelled, by: pd.DataFrame) -> Json:
    """Score and audit all the rows, the parts of each column of `by`, and the latest batches.

    `by` is as `as_categories` gives it. Subgroups of one of the model's inputs differ from training
    by design, so they are not audited.
    """
    predictions, origin, level = labelled.predictions, labelled.origin, labelled.level
    readable = np.delete(np.arange(len(new.x)), list(new.reading.problems))
    inputs, goal = {field.name for field in model.preprocessing.reader.fields}, goal_of(model)
    timed = [n for n in by if by[n].cat.ordered and len({*by[n]} - {MISSING_SUBGROUP}) > 1]

    def audited(scores: Json | None, rows: Array, is_wanted: bool = True) -> Json:
        """Add the audit's severe findings, without their evidence, which may quote the data."""
        findings = None
        if is_wanted and model.expectations is not None:
            severe = audit(model, new.take(np.intersect1d(rows, readable)), severe_only=True)
            findings = [{"column": own.column, "problem": own.fault.problem} for own in severe]
        scores = scores or predictions.take(origin[:0]).scores() | {"drift": []}
        return scores | {"findings": findings, "given_rows": len(rows)}

    def as_one_part(rows: Array, scored: Array) -> Json:
        parts = {ALL: scored} if len(scored) else {}
        return audited(subgroups.subgroup_scores(predictions, parts, level).get(ALL), rows)

    # The columns of batches go first, so that no other column keeps them from being shared.
    columns = {name: by[name].iloc[origin] for name in dict.fromkeys([*timed, *by])}
    scores = subgroups.scores_by(predictions, columns, level, dict.fromkeys(timed, goal), [])
    scored = {name: subgroups.shareable_rows(columns[name], predictions.group) for name in by}
    given = {name: _given_rows(by[name], scored[name], labelled) for name in by}
    metrics: Json = {ALL: as_one_part(readable, np.arange(len(origin))), "by": {}}
    for name, parts in given.items():
        is_wanted = name in timed or name not in inputs
        metrics["by"][name] = {v: audited(scores[name].get(v), parts[v], is_wanted) for v in parts}
    metrics["batches"] = [name for name in timed if len(dated(given[name])) > 1]
    splits = {ALL: predictions}
    for name in metrics["batches"][:1]:
        batches = dated(metrics["by"][name])
        if len(present := _present_batches(batches)) < len(batches):
            rows = np.concatenate([given[name][batch] for batch in present])
            positions = np.concatenate([scored[name].get(batch, origin[:0]) for batch in present])
            metrics[PRESENT] = as_one_part(rows, positions) | {"since": present[0]}
            splits[PRESENT] = predictions.take(positions)
    data = {
        "rows": len(new.x),
        "adapted": bool(model.adaptation and any(s.taken for s in model.adaptation.decisions)),
        "weighted": bool(np.ptp(predictions.weight)),
        **class_summary(model.preprocessing.target, splits),
    }
    return metrics | {"level": level, "threshold": model.threshold, "goal": goal, "data": data}


def _given_rows(values: pd.Series, scored: Parts, labelled: Labelled) -> Parts:
    """List the rows of each part, labelled or not. A batch without labels is still audited."""
    found = {}
    for value, rows in rows_by_value(values).items():
        if count_people(labelled.person[rows]) >= MIN_PEOPLE:
            pooled_name = with_rare(str(value))
            found[pooled_name if pooled_name in scored else str(value)] = rows
    if RARE in scored:
        found[RARE] = labelled.origin[scored[RARE]]
    return found


def dated(parts: Json) -> Json:
    """Keep the batches that have a place in time, without the rare and the missing dates."""
    undated = MISSING_SUBGROUP, RARE, with_rare(MISSING_SUBGROUP)
    return {name: own for name, own in parts.items() if name not in undated}


@dataclass
class Alarm:
    """A problem that one or more batches showed, with no clear spell between them."""

    problem: str
    """A problem of the audit, or the name of a metric that has drifted."""
    column: str | None
    """The input that has the problem, or None for a metric."""
    batches: list[str] = field(default_factory=list)
    rows_to_clear: int = 0
    """How many more rows must be free of the problem for the alarm to be over."""

    @property
    def is_over(self) -> bool:
        return self.rows_to_clear <= 0


def alarms_of(batches: Json) -> list[Alarm]:
    """List the alarms of batches that are in time order, the earliest first.

    An alarm ends after `ROWS_TO_CLEAR` rows without it, or as many as its last batch had. A drift
    that was only seen together with a broken column follows from that, and is no alarm.
    """
    alarms: list[Alarm] = []
    for name, batch in batches.items():
        seen = [(finding["problem"], finding["column"]) for finding in batch["findings"] or []]
        seen += [(metric, None) for metric in batch["drift"]]
        active = {(alarm.problem, alarm.column): alarm for alarm in alarms if not alarm.is_over}
        for key in seen:
            if key not in active:
                active[key] = Alarm(*key)
                alarms.append(active[key])
        for key, alarm in active.items():
            rows = batch["rows" if alarm.column is None else "given_rows"]
            if key in seen:
                alarm.batches.append(name)
                alarm.rows_to_clear = min(rows, ROWS_TO_CLEAR)
            else:
                alarm.rows_to_clear -= rows
    broken = {name for name, batch in batches.items() if batch["findings"]}
    return [alarm for alarm in alarms if alarm.column or not broken.issuperset(alarm.batches)]


def _present_batches(batches: Json) -> list[str]:
    """List the batches since an alarm last ended, or last began where some rows have labels."""
    names, start = list(batches), 0
    for alarm in alarms_of(batches):
        first = names.index(alarm.batches[0])
        if alarm.is_over:
            start = max(start, names.index(alarm.batches[-1]) + 1)
        elif any(batches[name]["rows"] for name in names[first:]):
            start = max(start, first)
    return names[start:]
