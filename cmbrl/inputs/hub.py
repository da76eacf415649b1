"""Pretrained networks for images and text: how one is downloaded, stored and cached.

No pickle is ever opened. transformers takes seconds to import, so it is imported where it is used.
"""

import copy
import hashlib
import json
import shutil
import sqlite3
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from cmbrl.errors import InputError
from cmbrl.storage import records
from cmbrl.storage.files import cache_folder, files_below, sha256_of
from cmbrl.utils.plugins import import_object, is_import_path, one_line

Item = TypeVar("Item")
Weights = dict[str, Tensor]
Compute = Callable[[list[Item]], Iterable[Mapping[Item, Tensor]]]
"""Gets the items that the cache lacks, and yields their features in batches."""

BATCH_SIZE = {"cpu": 16, "cuda": 128}
HUB_FILES = [
    *("*.json", "*.txt", "*.model", "*.jinja"),
    *("model.safetensors", "model-*.safetensors", "*/model.safetensors"),
]
"""The files of a model that are ever read: its settings, tokenizer and weights."""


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
        self.from_library: bool = spec.library != "module"
        self.eval().requires_grad_(False)

    @property
    def user_module(self) -> nn.Module | None:
        return None if self.from_library else self.network

    @abstractmethod
    def save_network(self, folder: Path) -> Weights:
        """Write a library's network to a folder, or return its weights to store beside the spec."""

    @staticmethod
    @abstractmethod
    def load_network(spec: Any, folder: Path, weights: Weights) -> nn.Module:
        """Build the network again from what `save_network` wrote or returned."""

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if self.from_library:
            weights = self.save_network(folder / self.record)
        else:
            weights = _save_module(self.network, folder / f"{self.record}.skops")
        records.write_record(folder, self.record, asdict(self.spec), weights)

    @classmethod
    def load(cls, folder: Path, trust: records.Trust) -> Self:
        fields, weights = records.read_record(folder, cls.record)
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
        self, keys: Mapping[Item, bytes], compute: Compute[Item], persist: bool = True
    ) -> dict[Item, Tensor]:
        """Give each item's features. Without `persist`, nothing is read or stored."""
        if persist and self.from_library:
            return cached(self.checksum, keys, compute)
        return {item: value for batch in compute([*keys]) for item, value in batch.items()}


def cached(network: str, keys: Mapping[Item, bytes], compute: Compute[Item]) -> dict[Item, Tensor]:
    """Give each item's features, from that network's cache where it has the item's key.

    Each computed batch is stored at once, so that an interrupted run resumes.
    """
    found = {}
    with _open_cache(cache_folder() / f"features-{network}.sqlite") as cache:
        for item, key in keys.items():
            for (value,) in cache.execute("SELECT value FROM features WHERE key = ?", (key,)):
                found[item] = torch.tensor(np.frombuffer(value, np.float32))
        for batch in compute([item for item in keys if item not in found]):
            rows = [(keys[item], value.numpy().tobytes()) for item, value in batch.items()]
            with cache:
                cache.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)
            found.update(batch)
    return found


@contextmanager
def _open_cache(path: Path) -> Iterator[sqlite3.Connection]:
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


def chosen_backbone(module: nn.Module | None, name: str) -> nn.Module | str | None:
    """Give the user's module, or the one that `package.module:Name` builds, or else the name.

    The name `none` gives None.
    """
    if module is not None or name.strip().lower() == "none":
        return module
    if not is_import_path(name):
        return name
    factory = import_object(name)
    with loading(name):
        module = factory if isinstance(factory, nn.Module) else factory()
        if not isinstance(module, nn.Module):
            raise ValueError("it is not a torch.nn.Module")
    return module


def _save_module(module: nn.Module, path: Path) -> Weights:
    """Write a user's module without its tensors, which skops cannot store, and return those.

    A tensor that several layers share is returned once, under their keys, one on each line.
    """
    keys_of: dict[Tensor, list[str]] = {}
    for named_tensors in (module.named_parameters, module.named_buffers):
        for key, value in named_tensors(remove_duplicate=False):
            keys_of.setdefault(value, []).append(key)
    skeleton = copy.deepcopy(module, memo=dict.fromkeys(map(id, keys_of)))  # They become None.
    path.write_bytes(records.dump_object(skeleton, f"The backbone {type(module).__name__}"))
    weights = {}
    for value, keys in keys_of.items():
        role = "parameter." if isinstance(value, nn.Parameter) else "buffer."
        weights[role + "\n".join(keys)] = value.clone()
    return weights


def _load_module(path: Path, weights: Weights, trust: records.Trust) -> nn.Module:
    """Read what `_save_module` stored. PyTorch's own layers need no trust."""
    harmless = {"collections.OrderedDict"}
    for kind in vars(nn).values():
        if isinstance(kind, type) and issubclass(kind, nn.Module):
            harmless.add(f"{kind.__module__}.{kind.__name__}")
    trusted = [name for name in records.types_to_trust(path) if name in harmless or name in trust]
    module: nn.Module = records.load_object(path, trusted)
    for name, value in weights.items():
        role, _, keys = name.partition(".")
        shared = nn.Parameter(value, requires_grad=False) if role == "parameter" else value
        for key in keys.split("\n"):
            owner, _, attribute = key.rpartition(".")
            setattr(module.get_submodule(owner), attribute, shared)
    return module


def model_folder(name: str) -> Path:
    """Return a local folder, or download a model of the Hugging Face hub without its pickles."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    cached = None
    try:
        cached = try_to_load_from_cache(name, "model.safetensors")
        with disable_progress_bars() if cached else nullcontext():
            return Path(snapshot_download(name, allow_patterns=HUB_FILES))
    except Exception as error:  # Each version of the hub's client raises other errors.
        if isinstance(cached, str):  # The client falls back to its cache only for some of them.
            return Path(cached).parent
        raise InputError(
            f"Cannot download the backbone {name!r} ({type(error).__name__}). Check the name and "
            "the network, or give a folder that holds its model.safetensors and config.json."
        ) from None


def read_settings(path: Path) -> Any:
    """Read a JSON file of settings, or return {} if there is none."""
    return json.loads(path.read_bytes()) if path.is_file() else {}


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Build a network from a fixed seed, and name the backbone in any error."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    except InputError:
        raise
    except Exception as error:
        reason = error if type(error) is ValueError else one_line(error)
        raise InputError(f"Cannot use {name} as a backbone: {str(reason).rstrip('.')}.") from None


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide the progress bars of transformers, and its report of a classifier's unused weights."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def refuse_pickles(folder: Path) -> None:
    """Raise unless all the weights that a library would open in this folder are safetensors.

    `use_safetensors=True` is not enough: config.json and the index of shards can name any file.
    """
    config = read_settings(folder / "config.json")
    named = config.get("transformers_weights")
    index = named if str(named).endswith(".json") else "model.safetensors.index.json"
    files = list(read_settings(folder / index).get("weight_map", {}).values())
    if named not in (None, index):
        files.append(named)
    transformers_reads_them = bool(files) and "model_type" in config
    if not transformers_reads_them and not (folder / "model.safetensors").is_file():
        files += [path.name for path in folder.glob("pytorch_model*.bin")]
    for file in files:
        if not file.endswith(".safetensors"):
            raise ValueError(f"{file} is a pickle, which could run code. Convert it to safetensors")


def load_pretrained(kind: Any, folder: Path, config: Any = None) -> tuple[Any, bool]:
    """Load a transformers model, and say whether its files had the pooler's weights.

    Any other missing weight is an error, since transformers would draw it at random.
    """
    refuse_pickles(folder)
    with quiet_transformers():
        network, report = kind.from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    missing = [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")]
    for key in sorted(missing):
        if "pooler" not in key:
            raise ValueError(f"it lacks the weights {key}")
    return network.float(), not missing


def save_pretrained(part: Any, folder: Path, **options: Any) -> None:
    """Save a model or tokenizer as its library does, so that later versions of that can read it."""
    modules = part.modules() if isinstance(part, nn.Module) else []
    with quiet_transformers(), records.writing(folder), ExitStack() as hooks:
        for module in modules:
            if hasattr(module, "save_pretrained"):
                hook = module.register_state_dict_post_hook(
                    lambda _, weights, *__: weights.update(records.unshared(weights))
                )
                hooks.callback(hook.remove)
        part.save_pretrained(str(folder), **options)
    # safetensors writes for the owner alone, which a serving account could not read.
    for name in files_below(folder):
        shutil.copymode(next(folder.glob("config*.json")), folder / name)
