"""The wrapper of a pretrained network, for images or text: how it is stored, and its cache."""

import copy
import hashlib
import sqlite3
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from cmbrl.errors import InputError
from cmbrl.inputs.hub import loading
from cmbrl.storage.files import cache_folder, files_below, sha256_of
from cmbrl.storage.records import (
    Trust,
    dump_object,
    load_object,
    read_record,
    types_to_trust,
    write_record,
)
from cmbrl.utils.plugins import import_object

Item = TypeVar("Item")
Weights = dict[str, Tensor]

BATCH_SIZE = {"cpu": 16, "cuda": 128}


class Backbone(nn.Module, ABC):
    """A frozen network that gives each image or text a vector of features.

    `spec` is a dataclass with the network's `name` and the `library` that builds it. The library
    "module" stands for a user's own module, which is stored with skops and is never cached,
    since its code may change under the same weights.
    """

    record: ClassVar[str]
    """Names its files in a stored model."""
    spec_class: ClassVar[type]

    def __init__(self, spec: Any, network: nn.Module) -> None:
        super().__init__()
        self.spec = spec
        self.network: Any = network
        self.eval().requires_grad_(False)

    @property
    def user_module(self) -> nn.Module | None:
        return self.network if self.spec.library == "module" else None

    @abstractmethod
    def save_network(self, folder: Path) -> Weights:
        """Write a library's network to a folder, or return its weights to store beside the spec."""

    @staticmethod
    @abstractmethod
    def load_network(spec: Any, folder: Path, weights: Weights) -> nn.Module:
        """Build the network again from what `save_network` wrote or returned."""

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if self.spec.library == "module":
            weights = _save_module(self.network, folder / f"{self.record}.skops")
        else:
            weights = self.save_network(folder / self.record)
        write_record(folder, self.record, asdict(self.spec), weights)

    @classmethod
    def load(cls, folder: Path, trust: Trust) -> Self:
        fields, weights = read_record(folder, cls.record)
        spec = cls.spec_class(**fields)
        if spec.library == "module":
            return cls(spec, _load_module(folder / f"{cls.record}.skops", weights, trust))
        with loading(spec.name):
            return cls(spec, cls.load_network(spec, folder / cls.record, weights))

    @cached_property
    def checksum(self) -> str:
        """A hash of all that a stored model would hold of it, apart from its name."""
        digest = hashlib.sha256(repr(replace(self.spec, name="")).encode())
        with tempfile.TemporaryDirectory() as scratch:
            for value in self.save_network(Path(scratch)).values():
                digest.update(value.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
            for name in files_below(Path(scratch)):
                digest.update(sha256_of(scratch / name).encode())
        return digest.hexdigest()

    def cached(
        self,
        keys: Mapping[Item, bytes],
        compute: Callable[[list[Item]], Iterable[Mapping[Item, Tensor]]],
        persist: bool = True,
    ) -> Iterator[tuple[Item, Tensor]]:
        """Yield each item with its features, from the cache where it has the item's key.

        `compute` gets the other items, and yields their features in batches. Each batch is stored
        at once, so that an interrupted run resumes. Without `persist`, nothing is read or stored.
        """
        if not persist or self.spec.library == "module":
            for batch in compute(list(keys)):
                yield from batch.items()
            return
        with _open_cache(self.checksum) as cache:
            missing = []
            for item, key in keys.items():
                row = cache.execute("SELECT value FROM features WHERE key = ?", (key,)).fetchone()
                if row is None:
                    missing.append(item)
                else:
                    yield item, torch.tensor(np.frombuffer(row[0], np.float32))
            for batch in compute(missing):
                rows = [(keys[item], value.numpy().tobytes()) for item, value in batch.items()]
                with cache:
                    cache.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)
                yield from batch.items()


@contextmanager
def _open_cache(checksum: str) -> Iterator[sqlite3.Connection]:
    path = cache_folder() / f"features-{checksum}.sqlite"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=600)) as cache:
            cache.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
            yield cache
    except (sqlite3.DatabaseError, PermissionError, NotADirectoryError) as error:
        raise InputError(
            f"Cannot use the feature cache {path} ({error}). "
            "Delete it, or set CMBRL_CACHE to another folder."
        ) from None


def build_module(path: str) -> nn.Module:
    """Build a user's `package.module:Name`. Its random weights are the same every time."""
    factory = import_object(path)
    with loading(path):
        module = factory if isinstance(factory, nn.Module) else factory()
    if not isinstance(module, nn.Module):
        raise InputError(f"The backbone {path!r} is not a torch.nn.Module.")
    return module


def _save_module(module: nn.Module, path: Path) -> Weights:
    """Write a user's module without its tensors, which skops cannot store, and return those.

    A tensor that several layers share is returned once, under their keys, one on each line.
    """
    skeleton = copy.deepcopy(module)
    keys_of: dict[Tensor, list[str]] = {}
    for named_tensors in (module.named_parameters, module.named_buffers):
        for key, value in named_tensors(remove_duplicate=False):
            keys_of.setdefault(value, []).append(key)
            _set_tensor(skeleton, key, None)
    path.write_bytes(dump_object(skeleton, f"The backbone {type(module).__name__}"))
    weights = {}
    for value, keys in keys_of.items():
        role = "parameter." if isinstance(value, nn.Parameter) else "buffer."
        weights[role + "\n".join(keys)] = value.clone()
    return weights


def _load_module(path: Path, weights: Weights, trust: Trust) -> nn.Module:
    """Read what `_save_module` stored. PyTorch's own layers need no trust."""
    harmless = {"collections.OrderedDict"}
    for kind in vars(nn).values():
        if isinstance(kind, type) and issubclass(kind, nn.Module):
            harmless.add(f"{kind.__module__}.{kind.__name__}")
    trusted = [name for name in types_to_trust(path) if name in harmless or name in trust]
    module: nn.Module = load_object(path, trusted)
    for name, value in weights.items():
        role, _, keys = name.partition(".")
        shared = nn.Parameter(value, requires_grad=False) if role == "parameter" else value
        for key in keys.split("\n"):
            _set_tensor(module, key, shared)
    return module


def _set_tensor(module: nn.Module, key: str, value: Tensor | None) -> None:
    owner, _, name = key.rpartition(".")
    setattr(module.get_submodule(owner), name, value)
