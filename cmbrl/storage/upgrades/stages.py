"""Records that earlier format versions spread over several files.

Before version 4, three stages wrote a record for each part of their product, where they now write
one. Version 1 left to the blanket's record which latents a predictor takes.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from cmbrl.errors import InputError

Json = dict[str, Any]
Tensors = dict[str, Tensor]
Read = Callable[[Path, str], tuple[Json, Tensors]]

NO_EVIDENCE = "The release that trained this model stored no evidence."


def assembled_record(folder: Path, name: str, read: Read) -> tuple[Json, Tensors] | None:
    """Read the record `name` from its older parts. None if it needs no assembly."""
    old = _OldFolder(folder, read)
    if name == "predictor":
        return _predictor(old, name), old.tensors
    if name in _STAGES and not old.has(name) and old.has(_STAGES[name][0]):
        return _STAGES[name][1](old), old.tensors
    return None


class _OldFolder:
    """Reads records, and gathers their tensors under keys that start with the record's name."""

    def __init__(self, path: Path, read: Read) -> None:
        self.path, self.read = path, read
        self.tensors: Tensors = {}

    def has(self, name: str) -> bool:
        return (self.path / f"{name}.json").exists()

    def fields(self, name: str) -> Json:
        fields, tensors = self.read(self.path, name)
        self.tensors.update({f"{name}/{key}": value for key, value in tensors.items()})
        _prefix_keys(list(fields.values()), f"{name}/")
        return fields

    def optional(self, name: str) -> Json:
        return self.fields(name) if self.has(name) else {}

    def rows(self, name: str) -> Json | None:
        return _object("Rows", self.fields(name)) if self.has(name) else None


def _prefix_keys(value: Any, prefix: str) -> None:
    match value:
        case list():
            for item in value:
                _prefix_keys(item, prefix)
        case {"tensor": str()} | {"array": str()} | {"class": _, "stem": str()}:
            for tag in value.keys() & {"tensor", "array", "stem"}:
                value[tag] = prefix + value[tag]
        case {"class": _, "fields": items} | {"items": items} | (dict() as items):
            _prefix_keys(list(items.values()), prefix)


def _object(kind: str, fields: Json) -> Json:
    return {"class": kind, "fields": fields}


def _prepared(old: _OldFolder) -> Json:
    summary = _as_items(old.read(old.path, "summary")[0])
    summary["text_step"] = len(old.tensors[old.fields("training")["y"]["tensor"]]) // 1_000 + 1
    return {
        "preprocessing": {"class": "Preprocessing", "stem": "coding", "fields": {}},
        **{part: old.rows(part) for part in ("training", "validation", "test", "returning")},
        "summary": _object("DataSummary", summary),
        "class_directions": None,
        "columns": None,
        "test_reading": None,
        **_without_learnt_columns(old.optional("profile")),
        **old.optional("truth"),
        "nuisances": old.optional("nuisances").get("nuisances", []),
        "wide": [],  # Its label scores are among its columns.
    }


def _as_items(value: Json) -> Json:
    """Mark the plain dictionaries, whose keys are the user's and could pass for tags."""
    return {
        key: {"items": _as_items(item)} if isinstance(item, dict) else item
        for key, item in value.items()
    }


def _without_learnt_columns(profile: Json) -> Json:
    if reading := profile.get("test_reading"):
        reading["fields"].pop("without_domain", None)
    return profile


def _latents(old: _OldFolder) -> Json:
    return {**old.fields("representation"), "rows": old.rows("latents")}


def _predictors(old: _OldFolder) -> Json:
    def by_split(name: str) -> Json:
        if not old.has(name):
            return {}
        folds = f"{name}-folds" if old.has(f"{name}-folds") else name
        names = {"validation": folds, "test": name}
        return {split: _object("Predictor", _predictor(old, own)) for split, own in names.items()}

    found: Json = {"by_split": by_split("predictor"), "baseline": by_split("baseline")}
    found |= {"held_out": old.rows("held_out"), **old.optional("deployment")}
    if old.has("representation"):  # Its residual scores replaced those of Phase I.
        scores = old.fields("representation")["representation"]["fields"]["score_maps"]
        found["scores"] = _object("LabelScores", {"maps": scores})
    return found


def _predictor(old: _OldFolder, name: str) -> Json:
    fields = old.fields(name)
    if fields.get("blanket") is not None:
        return fields
    width = len(old.tensors[fields["axes"]["tensor"]])
    fields["blanket"] = list(range(width))
    if name == "predictor":
        is_model = old.has("blanket")
        blanket = old.read(old.path if is_model else old.path.with_name("verify"), "blanket")[0]
        fields["blanket"] = blanket["selected"]
        if len(fields["blanket"]) != width or (is_model and blanket["latents"] != _count(old)):
            raise InputError(f"{old.path} holds files of two models. Copy the whole folder again.")
    if fields["status"] == "corrected" and not fields["findings"]:
        fields["findings"] = _findings(fields)
    return fields


def _count(old: _OldFolder) -> int:
    fields, tensors = old.read(old.path, "representation")
    own = fields["representation"]["fields"]
    return int(own["columns"]) if "columns" in own else len(tensors[own["active"]["tensor"]])


def _findings(predictor: Json) -> list[Json]:
    """Version 1 stored only the columns that were left out, or that a direction was ignored."""
    blanket = predictor["blanket"]
    found = [("column", [blanket[i]]) for i in predictor["left_out"]] or [("direction", blanket)]
    shared = {"p_value": predictor["p_value"], "removed": True, "evidence": NO_EVIDENCE}
    return [_object("Finding", {"kind": kind, "latents": own, **shared}) for kind, own in found]


_STAGES = {
    "prepare": ("training", _prepared),
    "train_vae": ("representation", _latents),
    "train_predictor": ("predictor", _predictors),
}
"""For each stage, a record that its folder always had, and the function that assembles it."""
