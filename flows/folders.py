"""An output folder may be new, empty, or an earlier output of the same kind."""

from pathlib import Path

from cmbrl.errors import InputError


def check_output_folder(folder: Path, marker: str, kind: str) -> None:
    """`marker` is a file that only an earlier output of that kind holds."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, so {folder} cannot be the output folder.")
    others = sorted(entry.name for entry in folder.glob("[!.]*"))
    if others and not (folder / marker).is_file():
        raise InputError(
            f"{folder} holds something other than a {kind}, such as {others[0]!r}. "
            "Choose a new or empty folder."
        )
