"""Upgrades of the readers of images, text and sparse matrices, and of their networks."""

from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from cmbrl.storage.upgrades import Upgrade

Fields = dict[str, Any]
Tensors = dict[str, Tensor]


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
    "encoder": _encoder,
    "sparse": _sparse,
    "text": _text,
}
UPGRADES_TO_4: dict[str, "Upgrade"] = {
    "backbone": _backbone_without_decoding,
    "coding": _image_reader,
}
