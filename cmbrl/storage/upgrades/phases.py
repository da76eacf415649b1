"""Upgrades of the results of the three phases. Before version 3, each had a layout of its own."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from cmbrl.storage.upgrades import Upgrade

Json = dict[str, Any]
Tensors = dict[str, Tensor]


def _object(kind: str, /, **fields: Any) -> Json:
    return {"class": kind, "fields": fields}


def _packed(kind: str, stem: str, /, **fields: Any) -> Json:
    return {"class": kind, "stem": stem, "fields": fields}


def _name_tensors(fields: Json, tensors: Tensors, *names: str) -> None:
    fields.update({name: {"tensor": name} for name in names if name in tensors})


def _rows(fields: Json, tensors: Tensors, version: int) -> None:
    _name_tensors(fields, tensors, *tensors)
    if version == 1:
        channels, named = fields.pop("channels"), fields.pop("named")
        hints: Json = {"direct_limit": 512} if named else {"channels": channels}
        if not fields.pop("own_columns"):
            pixels = channels is not None and not named
            hints = {"removable": False}
            hints |= {"jitter": 0.25} if pixels else {"blend": 0.1, "many_faint": True}
        fields["hints"] = hints
    fields["hints"]["named"] = fields["hints"].get("direct_limit") == 512
    renamed = {"blend": "mixup", "many_faint": "many_weak_features"}
    fields["hints"] = _object("Hints", **{renamed.get(k, k): v for k, v in fields["hints"].items()})


def _representation(fields: Json, tensors: Tensors, version: int) -> None:
    _name_tensors(fields, tensors, "active", "centre", "scale")
    fields["kept"] = fields.pop("active")
    architecture = fields.pop("architecture")
    fields["vae"] = architecture and _packed("VAE", "vae", **architecture)


def _screening(fields: Json, tensors: Tensors, version: int) -> None:
    weights = [key for key in tensors if key != "fold"]
    tensors.update({f"network.{key}": tensors.pop(key) for key in weights})
    _name_tensors(fields, tensors, "fold")
    fields["network"] = _packed("MLP", "network") if weights else None
    fields["evidence"] = [_object("Evidence", **item) for item in fields["evidence"]]


def _blanket(fields: Json, tensors: Tensors, version: int) -> None:
    fields["selected"] = fields.pop("members")


def _ensemble(own: Json, stem: str, prefix: str = "") -> Json:
    """`stem` starts the names of its files, and `prefix` those of its tensors."""

    def networks(*names: str) -> Json:
        return {name: _packed("MLP", prefix + name) for name in names}

    match own.pop("kind"):
        case "network":
            return _object("Networks", **networks("network"))
        case "in context":
            return _object("InContext", **networks("embedding", "network"))
        case "transported":
            typical = {name: {"tensor": name} for name in ("views", "shares")}
            return _object("Transported", **networks("encoder", "network"), **typical)
        case "trees":
            return _packed("Trees", stem, **own)
        case "estimators":
            return _packed("Estimators", stem, **own)
    members = {key: own.pop(key) for key in ("names", "views")}
    parts = [
        _ensemble(part, f"{stem}-member{number}", f"member{number}.")
        for number, part in enumerate(own.pop("parts"))
    ]
    mixture = _object("Mixture", **own)
    return _object("Blend", **members, parts=parts, knots={"tensor": "knots"}, mixture=mixture)


def _predictor_named(name: str) -> "Upgrade":
    def upgrade(fields: Json, tensors: Tensors, version: int) -> None:
        """In version 1 the ensemble is a network, which reads the whole blanket."""
        tensors.setdefault("intercept", tensors["axes"].new_zeros(1))
        _name_tensors(fields, tensors, "axes", "intercept", "moves")
        fields.setdefault("reads", list(range(len(tensors["axes"]))))
        fields["ensemble"] = _ensemble(fields.get("ensemble", {"kind": "network"}), name)
        fields["findings"] = [_object("Finding", **own) for own in fields.get("findings", [])]
        for key in ("before", "after"):
            if check := fields[key]:
                check.pop("loss_spread", None)
                fields[key] = _object("Check", **check | {"slopes": {"items": check["slopes"]}})

    return upgrade


def _networks_as_dataclasses(value: Any) -> None:
    if isinstance(value, dict) and value.get("class") == "Networks" and "stem" in value:
        value["fields"] = {"network": _packed("MLP", f"{value.pop('stem')}.network")}
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _networks_as_dataclasses(item)


UPGRADES_TO_3: dict[str, "Upgrade"] = {
    **dict.fromkeys(("training", "validation", "test", "latents", "held_out"), _rows),
    "representation": _representation,
    "screening": _screening,
    "blanket": _blanket,
    **{name: _predictor_named(name) for name in ("predictor", "baseline")},
    "deployment": lambda fields, tensors, version: _networks_as_dataclasses(fields),
}


def _fewer_hints(fields: Json, tensors: Tensors, version: int) -> None:
    old = fields["hints"]["fields"]
    kind = "table" if old.get("named") else "array"
    if not old.get("removable", True):
        kind = "feature latents" if old.get("many_weak_features") else "pixel latents"
    same = ("channels", "identified", "keep", "sources", "scores", "label_range", "time_ordered")
    fields["hints"] = _object("Hints", kind=kind, **{key: old[key] for key in same if key in old})


def _two_representations(fields: Json, tensors: Tensors, version: int) -> None:
    old = {key: fields.pop(key) for key in list(fields)}
    if old["vae"] is None:
        columns = len(tensors[old["kept"]["tensor"]])
        fields["representation"] = _object("IdentityRepresentation", columns=columns)
        return
    old["active"] = old.pop("kept")
    if rest := old.pop("rest", None):
        weights, intercept = (
            {"array": rest["fields"][k]["tensor"]} for k in ("weights", "constant")
        )
        old["score_maps"] = [
            _object("LinearMap", name="rest", source=None, weights=weights, intercept=intercept)
        ]
    fields["representation"] = _object("VAERepresentation", **old)


def _linear_map(name: str, source: int, projection: Json) -> Json:
    return _object("LinearMap", name=name, source=source, **projection["fields"])


def _text_maps(fields: Json, tensors: Tensors, version: int) -> None:
    """Each text's scores stay where they were, before its topics."""
    fields.update(vocabularies=[], maps=[], punctuation=True)
    for number, stored in enumerate(fields.pop("features")):
        old, words = stored["fields"], 2 * number
        fields["vocabularies"].append(_object("Vocabulary", buckets=old["buckets"], idf=old["idf"]))
        fields["maps"].append(_linear_map("words", words, old["words"]))
        if old["meaning"]:
            fields["maps"].append(_linear_map("meaning", words + 1, old["meaning"]))
        fields["maps"].append(_linear_map("topic", words + bool(old["meaning"]), old["topics"]))


def _sparse_maps(fields: Json, tensors: Tensors, version: int) -> None:
    old = fields.pop("projections")
    fields["maps"] = [_linear_map(name, 0, own) for name, own in old.get("items", old).items()]


UPGRADES_TO_4: dict[str, "Upgrade"] = {
    **dict.fromkeys(("training", "validation", "test", "latents", "held_out"), _fewer_hints),
    "representation": _two_representations,
    "text": _text_maps,
    "sparse": _sparse_maps,
}
