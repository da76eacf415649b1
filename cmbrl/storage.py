"""Results on disk: JSON plus safetensors under a format version. Nothing is pickled."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from cmbrl.errors import InputError

FORMAT_VERSION = 1

Json = dict[str, Any]


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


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


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder whose entries move into `target` only if the block succeeds.

    They replace entries of the same name. Whatever else `target` holds is left alone.
    """
    target = target.resolve()
    # Scratch space on the target's own file system makes each move a rename.
    nearest = next(folder for folder in (target, *target.parents) if folder.exists())
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=nearest) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        old.mkdir()
        yield new
        target.mkdir(parents=True, exist_ok=True)
        entries = sorted(new.iterdir())
        # All old entries leave first, so that a kill in between never mixes two results.
        for entry in entries:
            if (target / entry.name).exists():
                (target / entry.name).rename(old / entry.name)
        for entry in entries:
            entry.rename(target / entry.name)
