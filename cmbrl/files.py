"""Write files so that a failure or a kill never leaves half of one."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path


def cache_folder() -> Path:
    """For image features and downloaded benchmarks. Anything in it may be deleted."""
    return Path(os.environ.get("CMBRL_CACHE") or user_cache_path("cmbrl"))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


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
