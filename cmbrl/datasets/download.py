"""Download a benchmark's file, whole and checked or not at all."""

from collections.abc import Callable, Sequence
from http.client import HTTPException
from pathlib import Path

from torch.hub import download_url_to_file

from cmbrl.errors import InputError
from cmbrl.storage.files import staged_folder


def download(urls: Sequence[str], target: Path, is_whole: Callable[[Path], bool]) -> Path:
    """From the first address that gives the right content. A whole `target` is left as it is."""
    if target.is_file() and is_whole(target):
        return target
    failures = []
    for url in urls:
        try:
            with staged_folder(target.parent) as new:
                download_url_to_file(url, str(new / target.name))
                if not is_whole(new / target.name):
                    raise OSError("the file is truncated, or has another checksum")
            return target
        except (OSError, HTTPException) as error:
            failures.append(f"{url} ({error})")
    raise InputError(
        f"Cannot download {' or '.join(failures)}. Try again, or get a copy as docs/datasets.md "
        "describes and name its folder with --set data.folder=DIR."
    )
