"""Write files so that a failure or a kill never leaves half of one, and no other file is lost."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from cmbrl.errors import InputError

SCRATCH_PREFIX = ".partial-"


def cache_folder() -> Path:
    """Return the folder for cached features and downloads. Anything in it may be deleted."""
    return Path(os.environ.get("CMBRL_CACHE") or user_cache_path("cmbrl"))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_below(folder: Path) -> list[Path]:
    """List the files in a folder and its subfolders, relative to it."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def not_ours(path: Path) -> InputError:
    return InputError(
        f"{path} was not written by cmbrl, and would be overwritten. "
        "Move it, or choose another folder."
    )


@contextmanager
def staged_folder(target: Path, replaces: Collection[Path] | None = None) -> Iterator[Path]:
    """Yield an empty folder whose files move into `target` only if the block succeeds.

    A new file replaces an old one of the same name, and every other file is left alone. With
    `replaces`, exactly those old files are removed, and overwriting any other is an error.
    """
    target = target.resolve()
    # Scratch space on the target's own file system makes each move a rename.
    nearest = next(folder for folder in (target, *target.parents) if folder.exists())
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=nearest) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        yield new
        names = files_below(new)
        for name in names:
            allowed = replaces is None or name in replaces
            if (target / name).is_dir() or ((target / name).exists() and not allowed):
                raise not_ours(target / name)
        for folder in {target, *((target / name).parent for name in names)}:
            folder.mkdir(parents=True, exist_ok=True)
        # All old files leave first, so that a kill in between never mixes two results.
        for name in {*names, *(replaces or ())} if len(names) > 1 else ():
            (target / name).unlink(missing_ok=True)
        for name in names:
            shutil.move(new / name, target / name)
