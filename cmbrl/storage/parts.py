"""The serialiser: nested dataclasses of plain values, arrays and tensors, without a pickle."""

from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cmbrl.storage.records import Trust, read_record, under_prefix, with_prefix, write_record

_TAGS = {"array", "tensor", "items", "class"}


def save_parts(folder: Path, name: str, /, **parts: Any) -> None:
    """Write the record `name`.

    A value in another library's format, such as a network or CatBoost's trees, has the methods
    `pack(stem)` and `unpack(stem, fields, tensors, trust)`. Its files' names start with `stem`.
    """
    tensors: dict[str, Tensor] = {}

    def packed(value: Any, key: str) -> Any:
        if isinstance(value, Tensor):
            tensors[key] = value
            return {"tensor": key}
        if isinstance(value, np.ndarray):
            tensors[key] = torch.tensor(np.ascontiguousarray(value))
            return {"array": key}
        if isinstance(value, list | tuple):
            return [packed(item, f"{key}-{i}") for i, item in enumerate(value)]
        if isinstance(value, dict):
            items = {k: packed(v, f"{key}-{i}") for i, (k, v) in enumerate(value.items())}
            return {"items": items} if _TAGS & items.keys() else items
        if hasattr(value, "pack"):
            own, found = value.pack(folder / key)
            tensors.update(with_prefix(key, found))
            return {"class": type(value).__name__, "stem": key, "fields": own}
        if is_dataclass(value):
            own = {f.name: packed(getattr(value, f.name), f"{key}-{f.name}") for f in fields(value)}
            return {"class": type(value).__name__, "fields": own}
        return value.item() if isinstance(value, np.generic) else value

    folder.mkdir(parents=True, exist_ok=True)
    content = {key: packed(value, f"{name}-{key}") for key, value in parts.items()}
    write_record(folder, name, content, tensors)


def load_parts(
    folder: Path, name: str, classes: Iterable[type], trust: Trust = (), *, required: bool = False
) -> dict[str, Any]:
    """Read what `save_parts` wrote, if anything. Only those classes are ever built."""
    if not (required or (folder / f"{name}.json").exists()):
        return {}
    content, stored = read_record(folder, name)
    # In a file's memory they are not aligned as they were in training, and would round otherwise.
    tensors = {key: value.clone() for key, value in stored.items()}
    known: dict[str, Any] = {kind.__name__: kind for kind in classes}

    def unpacked(value: Any) -> Any:
        match value:
            case list():
                return [unpacked(item) for item in value]
            case {"tensor": key}:
                return tensors[key]
            case {"array": key}:
                return tensors[key].numpy()
            case {"class": kind, "stem": key, "fields": own}:
                stem = folder / Path(key).name
                return known[kind].unpack(stem, own, under_prefix(key, tensors), trust)
            case {"class": kind, "fields": own}:
                return known[kind](**{key: unpacked(item) for key, item in own.items()})
            case {"items": items} | (dict() as items):
                return {key: unpacked(item) for key, item in items.items()}
        return value

    return {key: unpacked(value) for key, value in content.items()}
