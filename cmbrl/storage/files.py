"""Write files so that a failure or a kill never leaves half of one."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

SCRATCH_PREFIX = ".partial-"


def cache_folder() -> Path:
    """Return the folder for cached features and downloads. Anything in it may be deleted."""
    return Path(os.environ.get("CMBRL_CACHE") or user_cache_path("cmbrl"))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksum_of(path: Path) -> str:
    """Compute a file's SHA-256. Text counts without its line endings, which git may change."""
    if path.suffix in (".csv", ".html", ".json", ".md", ".tex", ".txt"):
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    return sha256_of(path)


def files_below(folder: Path) -> list[Path]:
    """List the files in a folder and its subfolders, relative to it."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


@contextmanager
def scratch_near(target: Path) -> Iterator[Path]:
    """Yield an empty folder on the target's file system, from which each move is a rename."""
    target = target.resolve()
    nearest = next(folder for folder in (target, *target.parents) if folder.exists())
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=nearest) as scratch:
        Path(scratch, "new").mkdir()
        yield Path(scratch, "new")


def move_files(source: Path, target: Path, remove: Iterable[Path] = ()) -> None:
    """Move all files into `target`, over any of the same name, and delete those of `remove`."""
    names = files_below(source)
    for folder in {target, *((target / name).parent for name in names)}:
        folder.mkdir(parents=True, exist_ok=True)
    # All old files leave first, so that a kill in between never mixes two results.
    for name in {*names, *remove} if len(names) > 1 else {*remove} - {*names}:
        (target / name).unlink(missing_ok=True)
    for name in names:
        shutil.move(source / name, target / name)


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder whose files move into `target` only if the block succeeds.

    It overwrites files of the same name, so what a user may have touched goes through
    `ownership.Output` instead.
    """
    with scratch_near(target) as new:
        yield new
        move_files(new, target)
