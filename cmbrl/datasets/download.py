"""Download a benchmark's file, and verify its checksum."""

from collections.abc import Sequence
from pathlib import Path

from cmbrl.errors import InputError


def download(urls: Sequence[str], target: Path, checksum: str) -> Path:
    """Fetch a file from the first address that has its `algorithm:digest`, unless it is there."""
    import pooch

    failures = []
    for url in urls:
        try:
            return Path(pooch.retrieve(url, checksum, target.name, target.parent, progressbar=True))
        except OSError as error:
            failures.append(f"{url} ({error})")
        except ValueError:
            failures.append(f"{url} (the file is truncated, or has another checksum)")
    raise InputError(
        f"Cannot download {' or '.join(failures)}. Try again, or get a copy as docs/datasets.md "
        "describes and name its folder with --set data.folder=DIR."
    )
