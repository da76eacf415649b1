"""Split a data set, and fit the preprocessing on its training rows alone."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array, Dataset, take
from cmbrl.inputs.inspection import training_notes, zero_notes
from cmbrl.inputs.kinds import READER_KINDS, reader_class, reader_for
from cmbrl.inputs.labels import (
    domain_names,
    fit_labels,
    fit_target,
    seen_rows,
    unseen_domains,
    without_later_periods,
)
from cmbrl.inputs.missing import empty_cells, missing_by_domain
from cmbrl.inputs.names import Names
from cmbrl.inputs.overlap import copy_numbers, unseen_rows
from cmbrl.inputs.periods import in_time_order
from cmbrl.inputs.preprocessing import Preprocessing
from cmbrl.inputs.profile import PROFILE_CLASSES, ColumnProfile, covering, profile_columns
from cmbrl.inputs.reader import Reader, Reading, Setup, Unknown
from cmbrl.inputs.scaler import Scaler
from cmbrl.inputs.splits import group_numbers, validation_rows
from cmbrl.inputs.subgroups import subgroups_in
from cmbrl.inputs.target import Target
from cmbrl.inputs.weights import normalised
from cmbrl.params.parse import flatten
from cmbrl.params.schema import Params
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.storage.records import OWN_FILES, read_record, write_record
from cmbrl.utils.nuisance import Nuisance, Probe
from cmbrl.utils.rows import Hints, Rows

PARTS = ("training", "validation", "test")
EXCERPTS = 1_000
ONE_DOMAIN_WARNING = (
    "There is one training domain, so the invariance check cannot run and no shortcut can be found."
)


@dataclass(frozen=True)
class DataSummary:
    rows: int
    skipped: int
    notes: list[str]
    paths: list[str] | None
    """Of the images, by each row's origin."""
    missing: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    """For each column and domain with empty cells, their number and that of the domain's rows."""
    texts: dict[str, list[str]] = field(default_factory=dict)
    """For each column of text, the beginnings of those of `excerpt_rows`."""
    subgroups: dict[str, list[str]] = field(default_factory=dict)
    """For each column of evaluation.by, every row's subgroup, by its origin."""
    subgroup_order: dict[str, list[str]] = field(default_factory=dict)
    """For each of those columns, its subgroups in the order in which to list them."""
    set_aside: dict[str, int] = field(default_factory=dict)
    test_has_returning: bool = False
    """As in `overlap.Unseen`."""


@dataclass(frozen=True)
class Prepared:
    preprocessing: Preprocessing
    training: Rows
    validation: Rows
    test: Rows
    """Empty if no domain is left out."""
    summary: DataSummary
    columns: list[ColumnProfile] | None
    """For the audit. None if release 0.1.0 prepared the data."""
    test_reading: Reading | None
    """The unseen rows before they were scaled, if they have columns to audit."""
    without_domain: list[Tensor] = field(default_factory=list)
    """`Reading.without_domain` of the training rows, scaled."""
    nuisances: list[Nuisance] = field(default_factory=list)
    before: dict[str, Tensor] = field(default_factory=dict)
    """Each part's x as read with no regard to the nuisances, if that changes it."""
    truth: Tensor | None = None
    """The training rows' true latents, if a benchmark knows them."""
    true_blanket: list[int] = field(default_factory=list)
    named: pd.DataFrame | None = None
    """`Dataset.nuisance` by origin, which the step turns into `nuisances`. It is not stored."""
    returning: Rows | None = None
    """Among periods, the unseen rows of people who are in training."""

    def save(self, folder: Path) -> None:
        write_record(folder, "summary", asdict(self.summary))
        self.preprocessing.save(folder)
        save_parts(folder, "profile", columns=self.columns, test_reading=self.test_reading)
        save_parts(folder, "without_domain", columns=self.without_domain)
        save_parts(folder, "nuisances", nuisances=self.nuisances, before=self.before)
        save_parts(folder, "truth", truth=self.truth, true_blanket=self.true_blanket)
        for part in PARTS:
            getattr(self, part).save(folder, part)
        if self.returning is not None:
            self.returning.save(folder, "returning")

    @classmethod
    def load(cls, folder: Path) -> Self:
        training, validation, test = (Rows.load(folder, part) for part in PARTS)
        summary = DataSummary(**read_record(folder, "summary")[0])
        parts = load_parts(folder, "profile", (*PROFILE_CLASSES, Reading, Unknown))
        profile = parts.get("columns"), parts.get("test_reading")
        preprocessing = Preprocessing.load(folder, OWN_FILES)
        learnt = load_parts(folder, "without_domain", ()).get("columns", [])
        named = load_parts(folder, "nuisances", [Nuisance, Probe]) | load_parts(folder, "truth", ())
        if (folder / "returning.json").exists():
            named["returning"] = Rows.load(folder, "returning")
        return cls(preprocessing, training, validation, test, summary, *profile, learnt, **named)


def excerpt_rows(training: Rows) -> slice:
    """Choose the training rows whose texts the report may quote."""
    return slice(None, None, len(training) // EXCERPTS + 1)


def prepare(
    dataset: Dataset,
    params: Params,
    backbone: nn.Module | None = None,
    reweight: Callable[[Rows], Rows] | None = None,
) -> Prepared:
    """Turn a data set into scaled training, validation and test rows.

    `reweight` changes the weights by which the reader learns from the labels, and no others.
    """
    test_domains, in_time = unseen_domains(dataset, params.data), params.data.time_ordered
    dataset = _with_subgroups(dataset, params)
    if in_time:
        dataset = without_later_periods(dataset, test_domains)
    # Bad labels are refused before a backbone is loaded.
    fit_target(dataset, test_domains, params.data)
    setup = Setup(_for_features(params, dataset), backbone, dataset.ignored)
    reader = reader_for(dataset.x).start(dataset.x, setup)
    dataset = reader.usable(dataset, params.device)
    dataset, target, limits = fit_labels(dataset, test_domains, params.data)

    seen = _labelled(dataset, seen_rows(dataset, test_domains), target, in_time)
    copies = copy_numbers(dataset, seen.origin.numpy(), params.data, target.classes is None)
    unseen = unseen_rows(dataset, seen.origin.numpy(), copies, in_time)
    if dataset.group is None:  # Copies of a row stay in one fold, and count once.
        own = np.where(copies < 0, np.nan, copies)[seen.origin.numpy()]
        seen = replace(seen, group=torch.tensor(group_numbers(own, len(own))))
    held = validation_rows(seen, params.data.validation, params.seed)
    training, validation = (seen.take(torch.from_numpy(mask)) for mask in (~held, held))
    if len(training.group.unique()) < 2:
        raise InputError("All training rows are in one group, so none can be held out.")
    if limits is not None:
        training = replace(training, y=training.y.clamp(*target.encode(limits)))

    labels = reweight(training) if reweight else training
    reader, reading = reader.fit(take(dataset.x, training.origin.numpy()), labels, setup)
    hints, remarks = reader.hints(reading.values, setup), dict(reading.notes)
    hints = replace(hints, label_range=None if limits is None else target.encode(limits).tolist())
    hints = replace(hints, time_ordered=in_time)
    scaler, codes = Scaler.fit(reading.values, hints.channels is not None, training.group.numpy())
    preprocessing = Preprocessing(reader, scaler, target)
    training = replace(training, x=scaler(reading.values), hints=hints)
    learnt = [_scaled_as_last(own, reading.values, scaler) for own in reading.without_domain]
    zeros = zero_notes(reading.values, training, reader)
    columns = profile_columns(reader, reading, training)
    empty = [empty_cells(reader, reading, training)]
    del reading

    def scaled(rows: Rows) -> tuple[Rows, Reading]:
        x, reading = preprocessing.inputs(take(dataset.x, rows.origin.numpy()), params.device)
        remarks.update(
            {topic: note for topic, note in reading.notes.items() if topic not in remarks}
        )
        empty.append(empty_cells(reader, reading, rows))
        return replace(rows, x=x, hints=hints), reading

    validation, reading = scaled(validation)
    columns = covering(columns, reading)
    returning = None
    if len(unseen.returning):
        returning = _labelled(dataset, unseen.returning, target, in_time)
        x = preprocessing.inputs(take(dataset.x, unseen.returning), params.device)[0]
        returning = replace(returning, x=x, hints=hints)
    test, reading = scaled(_labelled(dataset, unseen.scored, target, in_time))
    notes = [*dataset.notes, *_idle_options(reader, setup), *remarks.values()]
    notes += [*zeros, *training_notes(training, reader, codes)]
    if len(seen.domains) == 1:
        notes.append(ONE_DOMAIN_WARNING)
    if target.classes and (new := int((test.y >= target.classes).sum())):
        notes.append(f"{new:,} unseen rows have a class that training lacks. They count as errors.")
    texts = reader.excerpts(take(dataset.x, training.origin[excerpt_rows(training)].numpy()))
    about = reader.pictures(dataset.x), missing_by_domain(empty), texts
    summary = DataSummary(len(dataset.y), dataset.skipped, notes, *about, *_subgroups(dataset))
    summary = replace(summary, set_aside=unseen.set_aside, test_has_returning=unseen.has_returning)
    raw = reading.take(np.arange(len(test))) if columns else None
    parts = training, validation, test
    found = Prepared(preprocessing, *parts, summary, columns, raw, learnt, named=dataset.nuisance)
    found = replace(found, returning=returning)
    if dataset.truth is None or not dataset.true_blanket:
        return found
    truth = torch.tensor(dataset.truth[training.origin.numpy()], dtype=torch.float32)
    return replace(found, truth=truth, true_blanket=list(dataset.true_blanket))


def _scaled_as_last(columns: Array, values: Array, scaler: Scaler) -> Tensor:
    """Scale columns that take the place of the last ones of these values."""
    start = values.shape[1] - columns.shape[1]
    return scaler(np.hstack([values[:, :start], columns]))[:, start:].clone()


def _with_subgroups(dataset: Dataset, params: Params) -> Dataset:
    """Find the subgroups among a frame's own columns, unless they came with the file."""
    if not params.evaluation.by or dataset.subgroups is not None:
        return dataset
    if not isinstance(dataset.x, pd.DataFrame):
        raise InputError("evaluation.by names a column, and this data is not a table.")
    found = subgroups_in(dataset.x, params.evaluation.by, params.data.categorical)
    return replace(dataset, subgroups=found)


def _subgroups(dataset: Dataset) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    columns = {} if dataset.subgroups is None else dict(dataset.subgroups.items())
    order = {name: list(pd.Categorical(cells).categories) for name, cells in columns.items()}
    return {name: cells.tolist() for name, cells in columns.items()}, order


def _for_features(params: Params, dataset: Dataset) -> Params:
    """data.categorical may name a nuisance, which no reader is given."""
    nuisance = Names("column", [] if dataset.nuisance is None else dataset.nuisance.columns)
    table = dataset.x if isinstance(dataset.x, pd.DataFrame) else pd.DataFrame()
    features = Names("column", set(map(str, table.columns)).difference(dataset.ignored))
    codes = tuple(n for n in params.data.categorical if features.get(n) or not nuisance.get(n))
    return replace(params, data=replace(params.data, categorical=codes))


def _labelled(dataset: Dataset, origin: Array, target: Target, in_time: bool) -> Rows:
    """Take those rows of the data set, as yet without their inputs."""
    names = domain_names(dataset)
    order = in_time_order(names, dataset.periods) if in_time else sorted(set(names))
    present = set(names[origin])
    domains = [name for name in order if name in present]
    u = pd.Index(domains, dtype=object).get_indexer(names[origin])
    group = None if dataset.group is None else dataset.group[origin]
    return Rows(
        x=torch.empty(len(origin), 0),
        y=target.encode(dataset.y[origin]),
        u=torch.tensor(u, dtype=torch.long),
        group=torch.tensor(group_numbers(group, len(origin)), dtype=torch.long),
        origin=torch.tensor(origin),
        classes=target.classes,
        domains=domains,
        weight=normalised(None if dataset.weight is None else dataset.weight[origin]),
        hints=Hints(time_ordered=in_time),
    )


def _idle_options(reader: Reader, setup: Setup) -> list[str]:
    """Name the parameters that were set for another kind of input."""
    given, defaults = flatten(setup.params), flatten(Params())
    others = {key for kind in READER_KINDS for key in reader_class(kind).options} - {
        *reader.options
    }
    idle = sorted(key for key in others if given[key] != defaults[key])
    idle += ["data.drop"] * bool(setup.ignored and reader.given_names is None)
    return [f"These have no effect on this kind of input: {listing(idle)}."] if idle else []
