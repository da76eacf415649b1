"""One cell of a sweep, and the keys under which it and its shared stages are stored.

A key covers the data's content, the code, and the parameters that are read. Equal keys thus mean
equal results, and whatever changes gets a new folder.
"""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import cmbrl
import cmbrl.flows
from cmbrl.flows.stages.graph import STAGES
from cmbrl.params.schema import Params
from cmbrl.storage import Json, read_record

SHARED_STAGES = ("prepare", "train_vae", "mi_tests", "verify")
PLACES = ("data.source", "data.folder")


@cache
def code_digest() -> str:
    """Of all that computes a cell. Line endings may differ between machines."""
    library, flows = (Path(package.__path__[0]) for package in (cmbrl, cmbrl.flows))
    files = [path for path in sorted(library.rglob("*.py")) if flows not in path.parents]
    files += [*sorted(flows.glob("stages/*.py")), flows / "sweep" / "computing.py"]
    return _digest([path.read_text("utf-8") for path in files])


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Cell:
    params: Params
    out: Path
    """The sweep's folder."""
    data: str
    """The digest of the data set."""
    images: bool
    weights: str = ""
    """The digest of a backbone that is a local file."""
    grid: Json = field(default_factory=dict)
    code: str = field(default_factory=code_digest)

    @property
    def name(self) -> str:
        p, values = self.params, (f"{key}={value}" for key, value in self.grid.items())
        return ", ".join([p.method, f"unseen {p.data.test_domain}", f"seed {p.seed}", *values])

    @cached_property
    def folder(self) -> Path:
        """It exists only once the cell is finished."""
        return self.out / "cells" / self._key("evaluate")

    def stage_folder(self, stage: str) -> Path:
        return self.out / "work" / f"{stage}-{self._key(stage)}"

    def result(self) -> Json:
        return read_record(self.folder, "cell")[0]

    def _key(self, stage: str) -> str:
        inputs = STAGES[stage].inputs(self.params)
        read = {key: value for key, value in inputs.items() if key not in PLACES}
        return _digest([self.code, self.data, self.weights, read])
