"""Fetch, store and fingerprint the pretrained networks that read images and text."""

import copy
import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from cmbrl.errors import InputError
from cmbrl.storage.files import files_below
from cmbrl.storage.records import Trust, dump_object, load_object, writing
from cmbrl.utils.plugins import import_object, one_line

HUB_FILES = ["*.json", "*.txt", "*.model", "model.safetensors", "model-*.safetensors"]


class _HiddenBar(tqdm):
    """Stands in for the hub's progress bar when there is nothing to download."""

    def __init__(self, *arguments: Any, name: object = None, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "disable": True})


def model_folder(name: str) -> Path:
    """Return a local folder, or download a model of the Hugging Face hub without its pickles."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    cached = None
    try:
        cached = try_to_load_from_cache(name, "model.safetensors")
        bar: Any = _HiddenBar if cached else None
        return Path(snapshot_download(name, allow_patterns=HUB_FILES, tqdm_class=bar))
    except Exception as error:  # Each version of the hub's client has other errors.
        if isinstance(cached, str):  # The client turns to its cache only for some of them.
            return Path(cached).parent
        raise InputError(
            f"Cannot download the backbone {name!r} ({type(error).__name__}). Check the name and "
            "the network, or give a folder that holds its model.safetensors and config.json."
        ) from None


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


def load_transformer(folder: Path, name: str) -> tuple[nn.Module, bool]:
    """Load a transformers model without its head, and say whether it has a trained pooler.

    Neither pickled weights nor code that the folder names are ever loaded.
    """
    from transformers import AutoModel

    try:
        with quiet_transformers(), torch.random.fork_rng(devices=[]):
            network, report = AutoModel.from_pretrained(
                folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
    except Exception as error:
        raise InputError(f"Cannot use {name} as a backbone: {one_line(error)}.") from None
    missing = [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")]
    for key in missing:
        if "pooler" not in key:
            raise InputError(f"Cannot use {name} as a backbone: it lacks the weights {key}.")
    for key, weight in network.named_parameters():
        if missing and "pooler" in key:
            weight.detach().zero_()  # Random ones would change the fingerprint.
    return network.float(), not missing


def save_transformer(part: Any, folder: Path) -> None:
    """Save a model or tokenizer as transformers does, so that its later versions can read it."""
    with quiet_transformers(), writing(folder):
        part.save_pretrained(folder)
    for name in files_below(folder):
        shutil.copymode(folder / "config.json", folder / name)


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
    """Write a user's module to a skops file, and return the tensors to store beside it."""
    path.write_bytes(module_structure(module))
    return {
        f"{'parameter' if isinstance(value, nn.Parameter) else 'buffer'}.{key}": value.clone()
        for key, value in _named_tensors(module).items()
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
        role, _, key = stored.partition(".")
        _set_tensor(module, key, nn.Parameter(value, False) if role == "parameter" else value)
    return module
