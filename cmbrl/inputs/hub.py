"""Download, read and write models in Hugging Face's format, without opening a pickle.

transformers takes seconds to import, so it is imported where it is used.
"""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cmbrl.errors import InputError
from cmbrl.storage.files import files_below
from cmbrl.storage.records import writing
from cmbrl.utils.plugins import one_line

HUB_FILES = [
    *("*.json", "*.txt", "*.model", "*.jinja"),
    *("model.safetensors", "model-*.safetensors", "*/model.safetensors"),
]
"""The files of a model that are ever read: its settings, tokenizer and weights."""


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
    with quiet_transformers(), writing(folder), ExitStack() as hooks:
        for module in modules:
            if hasattr(module, "save_pretrained"):
                hook = module.register_state_dict_post_hook(
                    lambda _, weights, *__: weights.update(unshared(weights))
                )
                hooks.callback(hook.remove)
        part.save_pretrained(str(folder), **options)
    # safetensors writes for the owner alone, which a serving account could not read.
    for name in files_below(folder):
        shutil.copymode(next(folder.glob("config*.json")), folder / name)


def unshared(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy the tensors that share an earlier one's memory, which safetensors refuses to store."""
    seen = set()
    separate = {}
    for key, value in weights.items():
        address = value.untyped_storage().data_ptr()
        separate[key] = value.clone() if address in seen else value
        seen.add(address)
    return separate
