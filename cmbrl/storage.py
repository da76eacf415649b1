"""Results on disk: JSON plus safetensors under a format version. Nothing is pickled."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from cmbrl.errors import InputError
from cmbrl.files import write_json

FORMAT_VERSION = 1

Json = dict[str, Any]


def write_record(
    folder: Path, name: str, fields: Mapping[str, Any], tensors: Mapping[str, Tensor] | None = None
) -> None:
    """Write `name.json`, and `name.safetensors` if there are tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    header = {"format_version": FORMAT_VERSION, "has_tensors": bool(tensors)}
    write_json(folder / f"{name}.json", {**header, **fields})
    if tensors:
        on_cpu = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
        path = folder / f"{name}.safetensors"
        safetensors.torch.save_file(on_cpu, path)
        # safetensors writes for the owner alone, which a serving account could not read.
        shutil.copymode(folder / f"{name}.json", path)


def read_record(folder: Path, name: str) -> tuple[Json, dict[str, Tensor]]:
    """Read what `write_record` wrote, onto the CPU."""
    path = folder / f"{name}.json"
    try:
        fields = json.loads(path.read_bytes())
        version, has_tensors = fields.pop("format_version"), fields.pop("has_tensors")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this cmbrl reads up to "
                f"{FORMAT_VERSION}. Upgrade cmbrl."
            )
        path = folder / f"{name}.safetensors"
        return fields, safetensors.torch.load_file(path) if has_tensors else {}
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path} is missing, so {folder} is not a whole cmbrl result.") from None
    except (ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Copy it again.") from None


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{key}": value for key, value in tensors.items()}


def under_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}."
    return {key[len(start) :]: value for key, value in tensors.items() if key.startswith(start)}
