"""Check what a sweep is asked to do, and list its cells."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from cmbrl import limits
from cmbrl.data.dataset import ImageFiles
from cmbrl.data.digest import digest_of
from cmbrl.data.prepare import domain_names
from cmbrl.data.sources import load_dataset
from cmbrl.errors import InputError
from cmbrl.files import sha256_of
from cmbrl.flows.options import assignment
from cmbrl.flows.sweep.cell import Cell
from cmbrl.params.parse import flatten, override
from cmbrl.params.schema import BENCHMARKS, DataParams, Params
from cmbrl.tables.cells import Names

MAX_CELLS = 50_000
NOT_IN_A_GRID = (
    *("method", "seed", "workers", "device"),
    *(f"data.{name}" for name in ("source", "folder", "target", "domain", "test_domain", "task")),
)


@dataclass(frozen=True)
class Sweep:
    params: Params
    out: Path
    methods: Sequence[str]
    seeds: int
    grid: Sequence[str] = ()
    """Each as KEY=A,B."""
    workers: int = 1
    scheduler: str | None = None


class _Data(NamedTuple):
    digest: str
    images: bool
    domains: list[str]


class Planner:
    """Makes cells, and reads each data set once for all of them."""

    def __init__(self, out: Path) -> None:
        self.out = out.resolve()
        self._read, self._weights = cache(_read), cache(_local_weights)

    def data(self, params: Params) -> _Data:
        same_rows = replace(params.data, test_domain=None, validation=0)
        return self._read(same_rows, params.seed * (params.data.source in BENCHMARKS))

    def cell(self, params: Params, grid: Mapping[str, Any] | None = None) -> Cell:
        params = _with_absolute_paths(override(params, grid or {}))
        digest, images, _ = self.data(params)
        weights = self._weights(params.images.backbone) if images else ""
        return Cell(params, self.out, digest, images, weights, dict(grid or {}))


def plan(sweep: Sweep) -> list[Cell]:
    """Cells that share a VAE lie far apart, so that workers seldom wait for each other."""
    params = _with_absolute_paths(sweep.params)
    if sweep.seeds < 1 or sweep.workers < 1:
        raise InputError("--seeds and --workers must be at least 1.")
    methods, grid = _values("method", sweep.methods), _grid(sweep.grid)
    if grid and 0 in grid.get("data.validation", [params.data.validation]):
        raise InputError(
            "A grid is chosen among on validation rows, so data.validation cannot be 0."
        )
    planner = Planner(sweep.out)
    domains = planner.data(params).domains
    if len(domains) < 2:
        raise InputError("A sweep needs two domains or more. Name their column with --domain.")
    if params.data.test_domain is not None:
        domains = [Names("domain", domains).find(params.data.test_domain)]
    count = math.prod(map(len, [methods, domains, *grid.values()])) * sweep.seeds
    limits.refuse_above(MAX_CELLS, count, "cells", "Ask for fewer seeds or grid values.")
    seeds = range(params.seed, params.seed + sweep.seeds)
    return [
        planner.cell(
            override(params, {"method": method, "seed": seed, "data.test_domain": domain}),
            dict(zip(grid, point, strict=True)),
        )
        for point, method, seed, domain in product(product(*grid.values()), methods, seeds, domains)
    ]


def _values(key: str, texts: Sequence[str]) -> list[Any]:
    """Checked, and each once."""
    given = [text.strip() for text in texts if text.strip()] or [""]
    return list(dict.fromkeys(flatten(override(Params(), {key: text}))[key] for text in given))


def _grid(assignments: Sequence[str]) -> dict[str, list[Any]]:
    texts: dict[str, list[str]] = {}
    for key, values in map(assignment, assignments):
        if key in NOT_IN_A_GRID:
            raise InputError(f"{key} cannot be in --grid, which chooses among a method's settings.")
        texts.setdefault(key, []).extend(values.split(","))
    return {key: _values(key, values) for key, values in texts.items()}


def _with_absolute_paths(params: Params) -> Params:
    """A worker has a working directory of its own."""
    source, folder, backbone = params.data.source, params.data.folder, params.images.backbone
    if source in BENCHMARKS and folder is None and Path(source).is_dir():
        folder = source
    paths = {
        "data.source": None if source in BENCHMARKS else source,
        "data.folder": folder,
        "images.backbone": backbone,
    }
    found = {key: Path(path).expanduser() for key, path in paths.items() if path}
    return override(params, {key: str(p.absolute()) for key, p in found.items() if p.exists()})


def _read(params: DataParams, seed: int) -> _Data:
    dataset = load_dataset(params, seed)
    images = isinstance(dataset.x, ImageFiles)
    return _Data(digest_of(dataset), images, sorted(set(domain_names(dataset))))


def _local_weights(backbone: str) -> str:
    path = Path(backbone)
    files = [path / "model.safetensors", path / "config.json"]
    if path.is_file():
        files = [path, path.with_name("config.json")]
    return "".join(sha256_of(file) for file in files if file.is_file())
