"""Check what a sweep is asked to do, and list its cells."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from cmbrl.datasets.sources import load_dataset
from cmbrl.errors import InputError, unknown_name
from cmbrl.flows.dvc import with_paths
from cmbrl.flows.options import METRICS, SELECTIONS, assignment
from cmbrl.flows.sharing import file_names_only, reading_data
from cmbrl.flows.sweep.cell import Cell, source_digest
from cmbrl.inputs.dataset import Dataset, ImageFiles
from cmbrl.inputs.hashing import digest_of
from cmbrl.inputs.hub import HUB_FILES
from cmbrl.inputs.periods import in_time_order
from cmbrl.inputs.splits import domain_names, find_domain, seen_rows
from cmbrl.inputs.target import Target
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import override, value_of
from cmbrl.params.schema import BENCHMARKS, DataParams, Params
from cmbrl.predictor.tuning import choose_learner
from cmbrl.storage.files import sha256_of
from cmbrl.storage.ownership import Output
from cmbrl.utils import limits
from cmbrl.utils.plugins import is_import_path

Grid = dict[str, list[Any]]

FILES = ("report.html", "results.csv", "table.md", "table.tex", "results.png")
MAX_CELLS = 50_000
NOT_IN_A_GRID = (
    *("method", "seed", "workers", "device"),
    *(f"data.{name}" for name in ("source", "folder", "target", "domain", "test_domain", "task")),
    *(f"data.{name}" for name in ("time_ordered", "period", "group", "weight", "positive")),
)


@dataclass(frozen=True)
class Sweep:
    params: Params
    out: Path
    methods: Sequence[str]
    seeds: int
    grid: Sequence[str] = ()
    """Each as KEY=A,B, or as METHOD:KEY=A,B for one method."""
    workers: int = 1
    scheduler: str | None = None
    select: str | None = None
    """A key of `METRICS`. None stands for accuracy or R²."""
    select_on: str = "validation"

    @property
    def output(self) -> Output:
        return Output(self.out, "cmbrl sweep")

    @property
    def name(self) -> str:
        """Tells it from other sweeps into the same folder, in Prefect and MLflow."""
        data, seeds = self.params.data, f"{self.seeds} seed{'s' * (self.seeds > 1)}"
        parts = [", ".join(sorted(map(str.strip, self.methods))), seeds]
        parts += map(file_names_only, self.grid)
        if data.test_domains:
            parts.append(f"unseen {', '.join(data.test_domains)}")
        source, folder = Path(data.source).name, self.out.resolve().name
        return f"sweep of {source} into {folder}: {'; '.join(parts)}"


class _Data(NamedTuple):
    digest: str
    has_images: bool
    task: str
    domains: list[str]
    labels: Dataset
    """The data set without its inputs."""


class Planner:
    """Makes cells, and reads each data set once for all of them."""

    def __init__(self, out: Path) -> None:
        self.out = out.resolve()
        self._read, self._weights = cache(_read), cache(_local_weights)
        self._source, self._check_learner = cache(source_digest), cache(choose_learner)

    def data(self, params: Params) -> _Data:
        same_rows = replace(params.data, test_domain=None, validation=0)
        seed = params.seed * (params.data.source in BENCHMARKS)
        return self._read(same_rows, seed, params.evaluation.by)

    def cell(self, params: Params, grid: dict[str, Any]) -> Cell:
        # A worker has a working directory of its own.
        params = with_paths(override(params, grid), Path.absolute)
        data = self.data(params)
        self._check_learner(apply_method(params).predictor, data.task)
        backbone = params.images.backbone if data.has_images else params.data.text_backbone
        extracts = data.has_images or bool(params.data.text)
        shared = [params.latent.prior, params.blanket.test, backbone if extracts else ""]
        shared += [params.data.source]
        own = (params.method, params.predictor.learner, params.predictor.objective)
        sources = {name: self._source(name) for name in (*shared, *own) if is_import_path(name)}
        files = self._weights(backbone) if extracts else ""
        files += "".join(sources.get(name, "") for name in shared)
        return Cell(params, self.out, data.digest, extracts, files, sources, grid)


def plan(sweep: Sweep) -> list[Cell]:
    """List the cells. Those that share a VAE lie far apart, so that workers seldom wait."""
    params = with_paths(sweep.params, Path.absolute)
    if sweep.seeds < 1 or sweep.workers < 1:
        raise InputError("--seeds and --workers must be at least 1.")
    grids = _grids(sweep.grid, sorted(_values("method", sweep.methods)))
    planner = Planner(sweep.out)
    data = planner.data(params)
    if len(data.domains) < 2:
        raise InputError("A sweep needs two domains or more. Name their column with --domain.")
    _check_selection(sweep, data, grids)
    sizes = {method: math.prod(map(len, grid.values())) for method, grid in grids.items()}
    nested = {method for method in grids if sizes[method] > 1 and sweep.select_on == "domains"}
    unseen = _left_out_in_turn(data, params.data, bool(nested))
    runs = sum(size * len(data.domains) ** (method in nested) for method, size in sizes.items())
    count = runs * len(unseen) * sweep.seeds
    limits.refuse_above(MAX_CELLS, count, "cells", "Ask for fewer seeds or grid values.")

    def cell(method: str, point: Sequence[Any], seed: int, domain: str) -> Cell:
        own = override(params, {"method": method, "seed": seed, "data.test_domain": domain})
        found = planner.cell(own, dict(zip(grids[method], point, strict=True)))
        if method not in nested:
            return found
        others = [other for other in data.domains if other != domain]
        if params.data.time_ordered:
            others = data.domains[1 : data.domains.index(domain)]
        left_out = [override(found.params, {"data.test_domain": other}) for other in others]
        inner = tuple(replace(found, params=each, excluded=domain) for each in left_out)
        return replace(found, inner=inner)

    points = [[(method, p) for p in product(*grid.values())] for method, grid in grids.items()]
    settings = [setting for column in zip_longest(*points) for setting in column if setting]
    seeds = range(params.seed, params.seed + sweep.seeds)
    return [
        cell(method, point, seed, domain)
        for (method, point), seed, domain in product(settings, seeds, unseen)
    ]


def _left_out_in_turn(data: _Data, params: DataParams, nested: bool) -> list[str]:
    """A period needs an earlier one to train on, and one more to choose a grid's value on."""
    needed = params.time_ordered * (1 + nested)
    wanted = list(dict.fromkeys(find_domain(data.labels, name) for name in params.test_domains))
    if early := [name for name in wanted if name in data.domains[:needed]]:
        raise InputError(
            f"Too few periods come before the test domain {early[0]!r}. The first that can be left "
            f"out is {data.domains[needed]!r}."
        )
    return wanted or data.domains[needed:]


def _check_selection(sweep: Sweep, data: _Data, grids: Mapping[str, Grid]) -> None:
    fitting = [name for name, metric in METRICS.items() if metric.task == data.task]
    if sweep.select not in (None, *fitting):
        raise unknown_name(f"metric for {data.task} named", str(sweep.select), fitting)
    if "worst_group" in (sweep.select or "") and not sweep.params.data.nuisance:
        raise InputError(f"--select {sweep.select} needs a --nuisance, which makes the groups.")
    if sweep.select_on not in SELECTIONS:
        raise unknown_name("--select-on", sweep.select_on, SELECTIONS)
    for grid in filter(None, grids.values()):
        if sweep.select_on == "domains" and len(data.domains) < 3:
            raise InputError("--select-on domains needs three domains or more.")
        shares = grid.get("data.validation", [sweep.params.data.validation])
        if sweep.select_on == "validation" and 0 in shares:
            raise InputError("Validation rows choose among a grid, so data.validation cannot be 0.")


def _values(key: str, texts: Sequence[str]) -> list[Any]:
    """Check the values, and list each once."""
    given = [text.strip() for text in texts if text.strip()] or [""]
    return list(dict.fromkeys(value_of(override(Params(), {key: text}), key) for text in given))


def _grids(assignments: Sequence[str], methods: Sequence[str]) -> dict[str, Grid]:
    """Give each method its grid. Values for one method take the place of those for all."""
    texts: dict[str, dict[str, list[str]]] = {scope: {} for scope in ("", *methods)}
    for scoped, values in map(assignment, assignments):
        scope, _, key = scoped.rpartition(":")
        scope = scope and _values("method", [scope])[0]
        if scope not in texts:
            raise InputError(f"--grid names the method {scope!r}, which is not among --methods.")
        if key in NOT_IN_A_GRID:
            raise InputError(f"{key} cannot be in --grid, which chooses among a method's settings.")
        texts[scope].setdefault(key, []).extend(values.split(","))
    return {
        method: {key: _values(key, values) for key, values in (texts[""] | texts[method]).items()}
        for method in methods
    }


@reading_data()
def _read(params: DataParams, seed: int, by: Sequence[str]) -> _Data:
    dataset = load_dataset(params, seed, by)
    has_images = isinstance(dataset.x, ImageFiles)
    task = Target.fit(dataset.y[seen_rows(dataset)], params.task).task
    labels = replace(dataset, x=dataset.y)
    names = set(domain_names(dataset))
    domains = in_time_order(names, dataset.periods) if params.time_ordered else sorted(names)
    return _Data(digest_of(dataset), has_images, task, domains, labels)


def _local_weights(backbone: str) -> str:
    path = Path(backbone)
    files = sorted(file for pattern in HUB_FILES for file in path.rglob(pattern))
    if path.is_file():
        files = [path, path.with_name("config.json")]
    return "".join(sha256_of(file) for file in files if file.is_file())
