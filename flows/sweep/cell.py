"""One cell of a sweep, and what its keys in the cache of steps cover.

That is the data's content, the code, and the parameters that are read. Whatever changes thus gets a
new folder.
"""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import cmbrl
import cmbrl.flows
from cmbrl.flows.sharing import file_names_only
from cmbrl.params.schema import Params
from cmbrl.steps.cache import StepCache
from cmbrl.storage.records import Json, read_record
from cmbrl.utils.plugins import is_import_path, source_files


@cache
def code_digest() -> str:
    """Hash all the code that computes a cell. Line endings may differ between machines."""
    library, flows = (Path(package.__path__[0]) for package in (cmbrl, cmbrl.flows))
    files = [path for path in sorted(library.rglob("*.py")) if flows not in path.parents]
    files += [*sorted(flows.glob("stages/*.py")), flows / "sweep" / "computing.py"]
    return _digest([path.read_text("utf-8") for path in files])


def source_digest(name: str) -> str:
    """Hash the code of a `package.module:Name`, with what it imports. Other names give ""."""
    files = source_files(name) if is_import_path(name) else []
    contents = [hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")) for file in files]
    return _digest(sorted(own.hexdigest() for own in contents)) if files else ""


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Cell:
    params: Params
    out: Path
    """The sweep's folder."""
    data: str
    """The digest of the data set."""
    extracts: bool
    """Whether a backbone reads the data."""
    weights: str = ""
    """The digest of the user's files that the shared stages read: a backbone, prior or test."""
    outside: str = ""
    """The digest of the user's code for the method, learner or objective."""
    grid: Json = field(default_factory=dict)
    excluded: str | None = None
    """Set in a cell that scores a grid value on a training domain: the unseen domain of the cell
    that it serves, whose rows it never reads."""
    inner: tuple["Cell", ...] = ()
    """The cells that score this one's grid values so."""
    sources: dict[str, str] = field(default_factory=dict)
    """The digest of each `package.module:Name` in the parameters, for a worker to compare."""
    code: str = field(default_factory=code_digest)

    @property
    def name(self) -> str:
        """The unseen domain comes first, since Prefect and MLflow cut long names."""
        p, values = (
            self.params,
            (f"{key}={file_names_only(value)}" for key, value in self.grid.items()),
        )
        if self.excluded is None:
            return ", ".join([f"{p.data.test_domain}: {p.method}", f"seed {p.seed}", *values])
        parts = (
            f"{self.excluded}: {p.method}",
            f"choosing on {p.data.test_domain}",
            f"seed {p.seed}",
        )
        return ", ".join([*parts, *values])

    @property
    def id(self) -> str:
        """Tells it from a cell of the same name, whose grid names a file in another folder."""
        return f"{self.name} {self.grid}"

    @property
    def cache(self) -> StepCache:
        """The stages that the sweep's cells share. The data counts by content, and not by path."""
        data = {"data.source": self.data, "data.folder": None, "excluded": self.excluded}
        return StepCache(self.out / "work", data | {"code": self.code, "weights": self.weights})

    @cached_property
    def folder(self) -> Path:
        """It exists only once the cell is finished."""
        return self.out / "cells" / self.cache.key("evaluate", self.params, outside=self.outside)

    def stage_folder(self, stage: str) -> Path:
        return self.cache.folder(stage, self.params)

    def result(self) -> Json:
        return read_record(self.folder, "cell")[0]
