"""Upgrades of the readers of tables, images, text and sparse matrices, and of their networks."""

from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from cmbrl.storage.upgrades import Upgrade

Fields = dict[str, Any]
Tensors = dict[str, Tensor]


def _preprocessing(fields: Fields, tensors: Tensors, version: int) -> None:
    if version == 1:
        unbounded = torch.tensor([[-torch.inf], [torch.inf]], dtype=torch.float64)
        tensors["bounds"] = unbounded.repeat(1, len(tensors["centre"]))
    if fields["kind"] != "table":
        return
    fields["reader"].setdefault("text", [])
    for column in fields["reader"]["columns"]:
        if column["kind"] == "category":
            column["categories"] = [key.removesuffix(" 00:00:00") for key in column["categories"]]
        if column["kind"] != "date":
            continue
        if version == 1:
            day_first = column.pop("day_first")
            separators = {True: "/-.", False: "/-", None: ""}[day_first]
            column["orders"] = dict.fromkeys(separators, day_first)
        # Those releases moved times to UTC, and put two-digit years within 50 years of 2026.
        column["format"] = {"orders": column.pop("orders"), "zone": "UTC", "years": [1976, 2075]}


def _projection(stem: str, tensors: Tensors) -> Fields | None:
    """Describe a linear map as `save_parts` does. Its tensors keep their keys."""
    arrays = {part: {"array": f"{stem}.{part}"} for part in ("weights", "intercept")}
    return {"class": "Projection", "fields": arrays} if f"{stem}.weights" in tensors else None


def _text(fields: Fields, tensors: Tensors, version: int) -> None:
    def column(number: int) -> Fields:
        own: Fields = {name: {"array": f"{number}.{name}"} for name in ("buckets", "idf")}
        for name, stem in {"words": "words", "meaning": "meaning", "topics": "topic"}.items():
            own[name] = _projection(f"{number}.{stem}", tensors)
        return {"class": "TextFeatures", "fields": own}

    fields["features"] = [column(n) for n in range(sum(key.endswith(".idf") for key in tensors))]


def _sparse(fields: Fields, tensors: Tensors, version: int) -> None:
    fields.update({name: {"array": name} for name in ("columns", "factor")})
    fields["projections"] = {"items": {s: _projection(s, tensors) for s in ("score", "direction")}}


def _encoder(fields: Fields, tensors: Tensors, version: int) -> None:
    """The folder holds a transformer alone: any Dense layer, prompt or lower-casing was skipped."""
    pooling, tokens = fields.pop("pooling"), fields.pop("tokens")
    fields["name"] = PureWindowsPath(fields["name"]).name if pooling else fields["name"]
    fields["library"] = "sentence-transformers" if pooling else "module"
    fields["defaults"] = {"pooling_mode": pooling, "max_seq_length": tokens} if pooling else {}


def _backbone(fields: Fields, tensors: Tensors, version: int) -> None:
    if fields.get("library") == "transformers":
        fields["arguments"]["class_token"] = True


def _image_reader(fields: Fields, tensors: Tensors, version: int) -> None:
    """Version 1 ignored a TIFF's depth and polarity, and its models keep getting such pixels."""
    if fields["kind"] == "images":
        fields["reader"]["tiff_tags"] = fields["reader"].pop("decoding", 1) > 1


def _backbone_without_decoding(fields: Fields, tensors: Tensors, version: int) -> None:
    fields.pop("decoding", None)


UPGRADES_TO_3: dict[str, "Upgrade"] = {
    "backbone": _backbone,
    "coding": _preprocessing,
    "encoder": _encoder,
    "sparse": _sparse,
    "text": _text,
}
UPGRADES_TO_4: dict[str, "Upgrade"] = {
    "backbone": _backbone_without_decoding,
    "coding": _image_reader,
}
