"""Results on disk: JSON plus safetensors, under a format version. Nothing is pickled."""

import json
import shutil
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from cmbrl.errors import InputError
from cmbrl.storage.files import checksum_of, files_below, write_json
from cmbrl.storage.upgrades import upgrade

FORMAT_VERSION = 4

Json = dict[str, Any]
Trust = Container[str]
"""The names of the types that a stored object may hold, beyond those that skops trusts."""


class _Everything:
    def __contains__(self, name: object) -> bool:
        return True


OWN_FILES: Final[Trust] = _Everything()
"""For the working files that one step of a training leaves for the next."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure of safetensors to write, such as a full disk, as the OSError that it is."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"Cannot write {path.name}: {error}") from None


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with writing(path):
        on_cpu = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
        safetensors.torch.save_file(unshared(on_cpu), path)


def unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy the tensors that share their memory with an earlier one, which safetensors refuses."""
    found, seen = {}, set()
    for key, value in tensors.items():
        address = value.untyped_storage().data_ptr()
        found[key] = value.clone() if address in seen else value
        seen.add(address)
    return found


def write_record(
    folder: Path, name: str, fields: Mapping[str, Any], tensors: Mapping[str, Tensor] | None = None
) -> None:
    """Write `name.json`, and `name.safetensors` if there are tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    header = {"format_version": FORMAT_VERSION, "has_tensors": bool(tensors)}
    write_json(folder / f"{name}.json", {**header, **fields})
    if tensors:
        write_tensors(folder / f"{name}.safetensors", tensors)
        # safetensors writes for the owner alone, which a serving account could not read.
        shutil.copymode(folder / f"{name}.json", folder / f"{name}.safetensors")


def read_record(folder: Path, name: str) -> tuple[Json, dict[str, Tensor]]:
    """Read the fields and tensors that `write_record` wrote, onto the CPU."""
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
        tensors = safetensors.torch.load_file(path) if has_tensors else {}
        if version < FORMAT_VERSION:
            upgrade(name, fields, tensors, version)
        return fields, tensors
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise _missing(path, folder) from None
    except (ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Copy it again.") from None


def _missing(path: Path, folder: Path) -> InputError:
    return InputError(f"{path} is missing, so {folder} is not a whole cmbrl result.")


def checksums(folder: Path) -> dict[str, str]:
    """Compute the SHA-256 of every file in a folder."""
    return {name.as_posix(): checksum_of(folder / name) for name in files_below(folder)}


def verify_checksums(folder: Path, expected: Mapping[str, str]) -> None:
    for name, checksum in expected.items():
        if not (folder / name).is_file():
            raise _missing(folder / name, folder)
        if checksum_of(folder / name) != checksum:
            raise InputError(
                f"{folder / name} is truncated, damaged or from another model: its checksum "
                "differs. Copy the whole folder again."
            )


def dump_object(value: object, what: str) -> bytes:
    """Serialise a user's own object with skops, and make sure that it can be read back."""
    import skops.io  # Takes seconds to import.

    try:
        content: bytes = skops.io.dumps(value)
        skops.io.loads(content, trusted=skops.io.get_untrusted_types(data=content))
    except Exception as error:
        raise InputError(
            f"{what} cannot be stored without a pickle ({error!r}). Define its classes and "
            "functions at the top level of a module, and let it hold only plain values and arrays."
        ) from None
    return content


def types_to_trust(path: Path) -> list[str]:
    """List the types in a skops file that skops does not trust. Nothing is imported."""
    import skops.io

    return list(skops.io.get_untrusted_types(file=path))


def load_object(path: Path, trust: Trust) -> Any:
    """Read what `dump_object` gave, if every type in it is trusted."""
    import skops.io

    types = types_to_trust(path)
    if refused := [name for name in types if name not in trust]:
        raise InputError(
            f"{path} holds types that could run code when they load. If you trust its source, "
            f"pass trust={refused}, or {' '.join(f'--trust {name}' for name in refused)}."
        )
    try:
        return skops.io.load(path, trusted=types)
    except (ImportError, AttributeError) as error:
        raise InputError(f"{path} needs code that cannot be imported here: {error}.") from None


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{key}": value for key, value in tensors.items()}


def under_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}."
    return {key[len(start) :]: value for key, value in tensors.items() if key.startswith(start)}
