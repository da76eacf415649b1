"""Upgrades of what the audit and adaptation store. Format version 1 has none of it."""

from statistics import NormalDist
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from cmbrl.storage.upgrades import Upgrade

Json = dict[str, Any]


def _object(kind: str, **fields: Any) -> Json:
    return {"class": kind, "fields": fields}


def _columns(profiles: list[Json]) -> None:
    """Version 2 has no tails. Its 5% quantiles stand in, with the shares that its means imply."""
    for profile in (stored["fields"] for stored in profiles):
        if profile["field"]["fields"]["kind"] != "number":
            profile["numbers"] = None
        if profile["numbers"] is None:
            continue
        numbers, mean = profile["numbers"]["fields"], profile["means"][0]["fields"]
        low, high, quantiles = numbers.pop("low"), numbers.pop("high"), numbers["quantiles"]
        moves = mean["usual"] - mean["low"], mean["high"] - mean["usual"]
        worst = (NormalDist().cdf(2 * abs(move) - 1.645) for move in moves)
        numbers["in_tails"] = [_object("Share", usual=0.05, worst=share) for share in worst]
        numbers["tails"] = [quantiles[0], quantiles[-1]]
        numbers["quantiles"] = [low, *quantiles, high]
        numbers["bounds"] = [low - (high - low) / 4, high + (high - low) / 4]
        numbers["size_deviation"] = next(iter(numbers.pop("size_noise")), 0.0)


def _rehearsal(old: Json) -> Json:
    steps = []
    if old["classes"] and old["calibration"]:
        rate = _object("ClassRate", levels=old["calibration"], **old["classes"]["fields"])
        steps.append((rate, [old["mixing"]]))
    if old["shortcut"]:
        steps.append((_object("Relearning", shortcut=old["shortcut"]), [old["relearning"]]))
    steps.append((_object("Recalibration"), old["recalibrating"]))
    steps.append((_object("Refinement"), old["refining"]))
    rehearsed = [
        _object("Rehearsed", step=step, gains=[g for own in gains for g in own["fields"]["each"]])
        for step, gains in steps
    ]
    return _object("Rehearsal", steps=rehearsed)


def _adaptation(old: Json, shortcut: Json | None) -> Json:
    steps = []
    if old["tilt"] and shortcut:
        pairs = zip(shortcut["fields"]["suspects"], old["relations"], strict=True)
        suspects = [_object("Suspect", **s["fields"] | {"relations": [now]}) for s, now in pairs]
        here = _object("ShortcutModel", **shortcut["fields"] | {"suspects": suspects})
        steps.append(_object("Relearning", shortcut=here, tilt=old["tilt"]))
    steps += [_object("Recalibration", line=line) for line in old["lines"]]
    steps += [old["refinement"]] if old["refinement"] else []
    decisions = [step["fields"] for step in old["steps"]]
    for decision in decisions:
        if decision["step"] == "broken column":  # What follows the colon quotes cells.
            decision["reason"] = decision["reason"].partition(": ")[0] + "."
    return _object(
        "Adaptation",
        rows=old["rows"],
        labels=old["labels"],
        decisions=[_object("Decision", **decision) for decision in decisions],
        repairs=old["repairs"],
        steps=steps,
    )


def _deployment(fields: Json, tensors: dict[str, Tensor], version: int) -> None:
    rehearsal = fields["rehearsal"] and fields["rehearsal"]["fields"]
    if fields.get("expectations"):
        _columns(fields["expectations"]["fields"]["columns"])
    if fields.get("adaptation"):
        old = fields["adaptation"]["fields"]
        fields["threshold"] = old["threshold"]
        fields["adaptation"] = _adaptation(old, rehearsal and rehearsal["shortcut"])
    fields["rehearsal"] = rehearsal and _rehearsal(rehearsal)


def _profile(fields: Json, tensors: dict[str, Tensor], version: int) -> None:
    _columns(fields["columns"] or [])


RENAMED_CLASSES = {
    "Rehearsed": "ValidatedStep",
    "Decision": "StepDecision",
    "ClassRate": "LabelShift",
    "Suspect": "SuspectCorrelations",
}
REMOVED_FIELDS = {
    "ColumnProfile": ["rows"],
    "Numbers": ["spread"],
    "Recalibration": ["spread", "centre"],
    "Relearning": ["tilt"],
    "Repair": ["name", "doubt"],
}


def _rename(value: Any) -> None:
    """Give all the objects within a value the names of version 4."""
    if isinstance(value, dict):
        if "class" in value:
            kind, fields = value["class"], value["fields"]
            value["class"] = RENAMED_CLASSES.get(kind, kind)
            if kind == "Suspect":
                fields["correlations"] = fields.pop("relations")
            if kind == "Relearning" and (tilt := fields.get("tilt")):
                fields.update(weights=tilt["fields"]["weights"], bias=tilt["fields"]["bias"])
            for name in REMOVED_FIELDS.get(kind, []):
                fields.pop(name, None)
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _rename(item)


def _to_version_4(fields: Json, tensors: dict[str, Tensor], version: int) -> None:
    if "rehearsal" in fields:
        rehearsal = fields.pop("rehearsal")
        fields["adaptation_validation"] = rehearsal and rehearsal["fields"]["steps"]
    _rename(fields)


UPGRADES_TO_3: dict[str, "Upgrade"] = {"deployment": _deployment, "profile": _profile}
UPGRADES_TO_4: dict[str, "Upgrade"] = {"deployment": _to_version_4, "profile": _to_version_4}
