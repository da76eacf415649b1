"""The serialiser: nested dataclasses of plain values, arrays and tensors, without a pickle."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from cmbrl.storage.records import Trust, read_record, under_prefix, with_prefix, write_record
from cmbrl.storage.upgrades.stages import assembled_record

T = TypeVar("T")

_TAGS = {"array", "tensor", "csr", "items", "class"}


@dataclass(frozen=True)
class Record(Generic[T]):
    """How one dataclass is stored: as `name.json`, with its tensors in `name.safetensors`."""

    name: str
    kind: type[T]
    classes: Iterable[type] = ()
    """Those that its fields may hold."""

    def save(self, value: T, folder: Path) -> None:
        save_parts(folder, self.name, **_fields_of(value))

    def load(self, folder: Path, trust: Trust = ()) -> T:
        return self.kind(**load_parts(folder, self.name, self.classes, trust, required=True))

    def load_field(self, folder: Path, field: str) -> Any:
        """Read one field, without the time that another may take, such as a backbone."""
        content, tensors = _read(folder, self.name)
        return _Unpacker(folder, tensors, self.classes, ())(content[field])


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
        if hasattr(value, "indptr"):
            return {"csr": packed([value.data, value.indices, value.indptr, value.shape], key)}
        if isinstance(value, list | tuple):
            return [packed(item, f"{key}-{i}") for i, item in enumerate(value)]
        if isinstance(value, dict):
            items = {k: packed(v, f"{key}-{i}") for i, (k, v) in enumerate(value.items())}
            return {"items": items} if _TAGS & items.keys() else items
        if hasattr(value, "pack"):
            content, own_tensors = value.pack(folder / key)
            tensors.update(with_prefix(key, own_tensors))
            return {"class": type(value).__name__, "stem": key, "fields": content}
        if is_dataclass(value):
            content = {k: packed(v, f"{key}-{k}") for k, v in _fields_of(value).items()}
            return {"class": type(value).__name__, "fields": content}
        return value.item() if isinstance(value, np.generic) else value

    folder.mkdir(parents=True, exist_ok=True)
    record = {key: packed(value, f"{name}-{key}") for key, value in parts.items()}
    write_record(folder, name, record, tensors)


def load_parts(
    folder: Path, name: str, classes: Iterable[type], trust: Trust = (), *, required: bool = False
) -> dict[str, Any]:
    """Read what `save_parts` wrote, if anything. Only those classes are ever built."""
    if not (required or (folder / f"{name}.json").exists()):
        return {}
    content, tensors = _read(folder, name)
    unpacked = _Unpacker(folder, tensors, classes, trust)
    return {key: unpacked(value) for key, value in content.items()}


def _fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)}


def _read(folder: Path, name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    return assembled_record(folder, name, read_record) or read_record(folder, name)


class _Unpacker:
    """Builds the values of one record.

    Tensors are copied out of the file's memory. There they are not aligned as they were in
    training, and would round otherwise.
    """

    def __init__(
        self, folder: Path, tensors: Mapping[str, Tensor], classes: Iterable[type], trust: Trust
    ) -> None:
        self.folder, self.tensors, self.trust = folder, tensors, trust
        self.classes: dict[str, Any] = {kind.__name__: kind for kind in classes}

    def __call__(self, value: Any) -> Any:
        match value:
            case list():
                return [self(item) for item in value]
            case {"tensor": key}:
                return self.tensors[key].clone()
            case {"array": key}:
                return self.tensors[key].clone().numpy()
            case {"csr": [*arrays, shape]}:
                from scipy.sparse import csr_array

                return csr_array(tuple(self(arrays)), tuple(shape))
            case {"class": kind, "stem": key, "fields": content}:
                tensors = {k: v.clone() for k, v in under_prefix(key, self.tensors).items()}
                stem = self.folder / Path(key).name
                return self.classes[kind].unpack(stem, content, tensors, self.trust)
            case {"class": kind, "fields": content}:
                return self.classes[kind](**{key: self(item) for key, item in content.items()})
            case {"items": items} | (dict() as items):
                return {key: self(item) for key, item in items.items()}
        return value
