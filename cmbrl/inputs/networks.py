"""Fetch, store and fingerprint the pretrained networks that read images and text."""

import copy
import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cmbrl.errors import InputError
from cmbrl.storage.files import files_below, sha256_of
from cmbrl.storage.records import Trust, dump_object, load_object, writing
from cmbrl.utils.plugins import import_object, one_line

WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "*/model.safetensors"]
HUB_FILES = ["*.json", "*.txt", "*.model", "*.jinja", *WEIGHT_FILES]
OTHER_WEIGHTS = {".bin", ".h5", ".msgpack", ".onnx", ".ot", ".pt"}
"""Formats that a folder may hold too, and that are never read."""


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
    except Exception as error:  # Each version of the hub's client has other errors.
        if isinstance(cached, str):  # The client turns to its cache only for some of them.
            return Path(cached).parent
        raise InputError(
            f"Cannot download the backbone {name!r} ({type(error).__name__}). Check the name and "
            "the network, or give a folder that holds its model.safetensors and config.json."
        ) from None


def json_in(path: Path) -> Any:
    """Read a file of settings. One that is absent sets nothing."""
    return json.loads(path.read_bytes()) if path.is_file() else {}


def build_module(path: str) -> nn.Module:
    """Call a user's `package.module:Name`. Its random weights are the same every time."""
    factory = import_object(path)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            module = factory if isinstance(factory, nn.Module) else factory()
        except Exception as error:
            raise InputError(f"Cannot build the backbone {path!r}: {one_line(error)}.") from None
    if not isinstance(module, nn.Module):
        raise InputError(f"The backbone {path!r} is not a torch.nn.Module.")
    return module


def fingerprint(network: nn.Module, settings: Mapping[str, Any]) -> str:
    """Hash a network's weights together with all else that decides its features."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for weights in network.state_dict().values():
        digest.update(weights.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def folder_fingerprint(folder: Path, settings: Mapping[str, Any]) -> str:
    """Hash a sentence encoder's files together with all else that decides its vectors."""
    modules = {folder / entry["path"] for entry in json_in(folder / "modules.json")}
    files = [path for place in {folder, folder / "1_Pooling", *modules} for path in place.glob("*")]
    content = {
        path.relative_to(folder).as_posix(): sha256_of(path)
        for path in files
        if path.is_file() and path.suffix not in OTHER_WEIGHTS
    }
    versions = [version(library) for library in ("sentence-transformers", "transformers")]
    described = json.dumps([content, settings, versions], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide its progress bars, and its report of the classifier's weights that go unused."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Load quietly, leave the random generator as it is, and name the backbone in any error."""
    try:
        with quiet_transformers(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # An untrained pooler is the same every time.
            yield
    except InputError:
        raise
    except Exception as error:
        reason = error if type(error) is ValueError else one_line(error)
        raise InputError(f"Cannot use {name} as a backbone: {str(reason).rstrip('.')}.") from None


def refuse_pickles(folder: Path) -> None:
    """Raise unless all the weights that a library would open in this folder are safetensors."""
    named = json_in(folder / "config.json").get("transformers_weights")
    index = named if str(named).endswith(".json") else "model.safetensors.index.json"
    files = list(json_in(folder / index).get("weight_map", {}).values())
    files += [named] if named not in (None, index) else []
    is_sharded_model = bool(files) and "model_type" in json_in(folder / "config.json")
    if not is_sharded_model and not (folder / "model.safetensors").is_file():
        files += [path.name for path in folder.glob("pytorch_model*.bin")]
    for file in files:
        if not file.endswith(".safetensors"):
            raise ValueError(f"{file} is a pickle, which could run code. Convert it to safetensors")


def load_weights(kind: Any, folder: Path, config: Any) -> tuple[Any, bool]:
    """Load a transformers model, and say whether it had its pooler's weights. It needs all else."""
    refuse_pickles(folder)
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


def unshared(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy the tensors that share an earlier one's memory, which safetensors refuses to store."""
    first = {value.untyped_storage().data_ptr(): key for key, value in reversed([*weights.items()])}
    own = set(first.values())
    return {key: value if key in own else value.clone() for key, value in weights.items()}


@contextmanager
def _saving_copies(part: Any) -> Iterator[None]:
    """Make the models in `part` give `unshared` weights to the library that saves them."""
    with ExitStack() as hooks:
        for module in part.modules() if isinstance(part, nn.Module) else []:
            if hasattr(module, "save_pretrained"):
                hook = module.register_state_dict_post_hook(
                    lambda _, weights, *__: weights.update(unshared(weights))
                )
                hooks.callback(hook.remove)
        yield


def save_pretrained(part: Any, folder: Path, **options: Any) -> None:
    """Save a model or tokenizer as its library does, so that its later versions can read it."""
    with quiet_transformers(), writing(folder), _saving_copies(part):
        part.save_pretrained(str(folder), **options)
    # safetensors writes for the owner alone, which a serving account could not read.
    for name in files_below(folder):
        shutil.copymode(next(folder.glob("config*.json")), folder / name)


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def _set_tensor(module: nn.Module, key: str, value: Tensor | None) -> None:
    owner, _, name = key.rpartition(".")
    setattr(module.get_submodule(owner), name, value)


def module_structure(module: nn.Module) -> bytes:
    """Serialise a user's module without its weights."""
    skeleton = copy.deepcopy(module)
    for key in _named_tensors(skeleton):
        _set_tensor(skeleton, key, None)
    return dump_object(skeleton, f"The backbone {type(module).__name__}")


def save_module(module: nn.Module, path: Path) -> dict[str, Tensor]:
    """Write a user's module to a skops file, and return the tensors to store beside it.

    A tensor that several layers share is stored once, under their keys, one on each line.
    """
    path.write_bytes(module_structure(module))
    keys: dict[Tensor, list[str]] = {}
    for key, value in _named_tensors(module).items():
        keys.setdefault(value, []).append(key)
    return {
        ("parameter." if isinstance(value, nn.Parameter) else "buffer.")
        + "\n".join(own): value.clone()
        for value, own in keys.items()
    }


class _AndTorchLayers:
    """Trusts PyTorch's own layers, and the container that a module holds, besides `trust`."""

    def __init__(self, trust: Trust) -> None:
        layers = (kind for kind in vars(nn).values() if isinstance(kind, type))
        self.own = {
            f"{kind.__module__}.{kind.__name__}" for kind in layers if issubclass(kind, nn.Module)
        }
        self.own.add("collections.OrderedDict")
        self.trust = trust

    def __contains__(self, name: object) -> bool:
        return name in self.own or name in self.trust


def load_module(path: Path, tensors: Mapping[str, Tensor], trust: Trust) -> nn.Module:
    module: nn.Module = load_object(path, _AndTorchLayers(trust))
    for stored, value in tensors.items():
        role, _, keys = stored.partition(".")
        shared = nn.Parameter(value, False) if role == "parameter" else value
        for key in keys.split("\n"):
            _set_tensor(module, key, shared)
    return module
