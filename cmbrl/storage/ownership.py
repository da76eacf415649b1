"""Which files cmbrl may replace: those that the same command wrote, and that nobody has changed.

Beside its files, each output has a hidden manifest with the command and their checksums.
"""

import json
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cmbrl.errors import InputError
from cmbrl.storage.files import (
    checksum_of,
    files_below,
    move_files,
    scratch_near,
    staged_folder,
    write_json,
)

MANIFEST, PREVIOUS = ".cmbrl-output.json", ".previous"
MODEL = "Model.save"
"""The command of a model's own folder."""

Checksums = dict[str, list[str] | None]
"""For each file, those that it may have. None if its writer recorded none."""


@dataclass(frozen=True)
class Output:
    folder: Path
    command: str
    exclusive: bool = True
    """Whether a folder that holds other files, and no output of this command, is refused."""
    manifest: str = MANIFEST

    @classmethod
    def of_file(cls, path: Path, command: str) -> Self:
        """A single file has a manifest of its own, so any number can share a folder."""
        return cls(path.parent, command, exclusive=False, manifest=f".{path.name}{MANIFEST}")

    def check(self, *names: str) -> Checksums:
        """Refuse unless writing those files would lose nothing. Return the earlier output."""
        self._refuse_file()
        command, recorded = self._earlier()
        files = {name: sums for name, sums in recorded.items() if (self.folder / name).exists()}
        if command != self.command:
            if files:
                raise InputError(
                    f"{self.folder} holds the output of {command}, which {self.command} would "
                    "overwrite. Choose a new or empty folder."
                )
            if self.exclusive and (others := sorted(self.folder.glob("[!.]*"))):
                kind = "a model" if self.command == MODEL else f"the output of {self.command}"
                raise InputError(
                    f"{self.folder} holds something other than {kind}, such as "
                    f"{others[0].name!r}. Choose a new or empty folder."
                )
        for name, sums in files.items():
            path = self.folder / name
            if sums is not None and not (path.is_file() and checksum_of(path) in sums):
                raise _would_be_lost(path, "has changed since cmbrl wrote it")
        self._refuse_foreign(name for name in names if name not in files)
        return files

    @contextmanager
    def writing(self, *, keep_rest: bool = False) -> Iterator[Path]:
        """Yield an empty folder whose files replace the earlier output if the block succeeds."""
        self._refuse_file()
        with scratch_near(self.folder) as new:
            yield new
            written: Checksums = {n.as_posix(): [checksum_of(new / n)] for n in files_below(new)}
            old = self.check(*written)
            old |= self._back_up([name for name, sums in old.items() if sums is None])
            # A kill among the moves leaves some old files and some new, which all stay ours.
            self._record({n: [*(old.get(n) or ()), *(written.get(n) or ())] for n in old | written})
            move_files(new, self.folder, remove=() if keep_rest else map(Path, old))
            self._record(old | written if keep_rest else written)

    def _earlier(self) -> tuple[str | None, Checksums]:
        path = self.folder / self.manifest
        if not path.exists():
            if self.manifest != MANIFEST or not any(self.folder.glob("*")):
                return None, {}
            from cmbrl.storage.upgrades.outputs import manifest_of

            return manifest_of(self.folder)
        try:
            content = json.loads(path.read_bytes())
            files = {name: list(sums) for name, sums in content["files"].items()}
            return content["command"], {name: files[name] for name in files if _is_below(name)}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is damaged. Choose another place for the output.") from None

    def _refuse_file(self) -> None:
        nearest = next(p for p in (self.folder, *self.folder.absolute().parents) if p.exists())
        if not nearest.is_dir():
            raise InputError(f"{nearest} is a file, so {self.folder} cannot be the output folder.")

    def _refuse_foreign(self, names: Iterable[str]) -> None:
        for path in (self.folder / name for name in names):
            if path.exists() and not (path.is_file() and path.stat().st_size == 0):
                raise _would_be_lost(path, "was not written by cmbrl, as far as it has a record")

    def _back_up(self, names: list[str]) -> Checksums:
        """Copy the files that have no checksum, since an edit to them cannot be noticed."""
        if names:
            with staged_folder(self.folder / PREVIOUS) as new:
                for name in names:
                    (new / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(self.folder / name, new / name)
            warnings.warn(
                f"An earlier release wrote {self.folder}, and kept no checksums. In case you "
                f"edited its files, copies are in {self.folder / PREVIOUS}.",
                stacklevel=1,
            )
        return {name: [checksum_of(self.folder / name)] for name in names}

    def _record(self, files: Checksums) -> None:
        with staged_folder(self.folder) as new:
            write_json(new / self.manifest, {"command": self.command, "files": files})


def _is_below(name: str) -> bool:
    """A folder may come from anyone, so its manifest has no say over files outside it."""
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _would_be_lost(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} {reason}, and would be overwritten. Move it, or choose another place."
    )
