"""Store nested dataclasses of plain values and arrays as one record, without a pickle."""

from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cmbrl.storage.records import read_record, under_prefix, with_prefix, write_record


def save_parts(folder: Path, name: str, **parts: Any) -> None:
    """Write the record `name`. An ensemble, which has a `kind`, writes its own files beside it."""
    tensors: dict[str, Tensor] = {}

    def packed(value: Any, key: str) -> Any:
        if isinstance(value, np.ndarray):
            tensors[key] = torch.tensor(np.ascontiguousarray(value))
            return {"array": key}
        if isinstance(value, list | tuple):
            return [packed(item, f"{key}-{i}") for i, item in enumerate(value)]
        if isinstance(value, dict):
            return {"items": {k: packed(v, f"{key}-{i}") for i, (k, v) in enumerate(value.items())}}
        if hasattr(value, "save"):
            own, found = value.save(folder / key)
            tensors.update(with_prefix(key, found))
            return {"class": type(value).__name__, "stem": key, "fields": own}
        if is_dataclass(value):
            own = {f.name: packed(getattr(value, f.name), f"{key}-{f.name}") for f in fields(value)}
            return {"class": type(value).__name__, "fields": own}
        return value.item() if isinstance(value, np.generic) else value

    folder.mkdir(parents=True, exist_ok=True)
    content = {key: packed(value, f"{name}-{key}") for key, value in parts.items()}
    write_record(folder, name, content, tensors)


def load_parts(folder: Path, name: str, classes: Iterable[type]) -> dict[str, Any]:
    """Read what `save_parts` wrote, if anything. Only those classes are ever built."""
    if not (folder / f"{name}.json").exists():
        return {}
    content, tensors = read_record(folder, name)
    known: dict[str, Any] = {kind.__name__: kind for kind in classes}

    def unpacked(value: Any) -> Any:
        match value:
            case list():
                return [unpacked(item) for item in value]
            case {"array": key}:
                return tensors[key].numpy()
            case {"items": items}:
                return {key: unpacked(item) for key, item in items.items()}
            case {"class": kind, "stem": key, "fields": own}:
                return known[kind].load(
                    folder / Path(key).name, own, under_prefix(key, tensors), ()
                )
            case {"class": kind, "fields": own}:
                return known[kind](**{key: unpacked(item) for key, item in own.items()})
        return value

    return {key: unpacked(value) for key, value in content.items()}
