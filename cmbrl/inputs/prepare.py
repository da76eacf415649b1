"""Split a data set, and fit the preprocessing on its training rows alone."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from cmbrl.errors import InputError, listing
from cmbrl.inputs import splits
from cmbrl.inputs.dataset import Array, Dataset, Inputs, group_numbers, normalised_weights, take
from cmbrl.inputs.hashing import copy_numbers
from cmbrl.inputs.periods import in_time_order
from cmbrl.inputs.preprocessing import Preprocessing, kind_of, reader_class
from cmbrl.inputs.profile import (
    PROFILE_CLASSES,
    ColumnProfile,
    covering,
    empty_cells,
    missing_by_domain,
    profile_columns,
    training_notes,
    zero_notes,
)
from cmbrl.inputs.reader import Reader, Reading, Setup, Unknown
from cmbrl.inputs.roles import subgroups_in
from cmbrl.inputs.scaler import Scaler
from cmbrl.inputs.target import Target, fit_labels, fit_target
from cmbrl.inputs.wide import WideFeatures, stacked
from cmbrl.io.cells import Names
from cmbrl.params.concepts import is_concept
from cmbrl.params.parse import flatten
from cmbrl.params.schema import Params
from cmbrl.storage.parts import Record
from cmbrl.utils.nuisance import Nuisance, Probe
from cmbrl.utils.rows import Hints, Rows

KEPT_TEXTS = 5_000
"""At most so many training texts are kept, to find the words that the model relies on."""
ONE_DOMAIN_WARNING = (
    "There is one training domain, so the invariance check cannot run and no shortcut can be found."
)


@dataclass(frozen=True)
class DataSummary:
    """What the report and the metrics say about the data."""

    rows: int
    skipped: int
    notes: list[str]
    paths: list[str] | None
    """Of the images, by each row's origin."""
    missing: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    """For each column and domain with empty cells, their number and that of the domain's rows."""
    texts: dict[str, list[str]] = field(default_factory=dict)
    """For each column of text, those of every `text_step`-th training row."""
    text_step: int = 1
    subgroups: dict[str, list[str]] = field(default_factory=dict)
    """For each column of evaluation.by, every row's subgroup, by its origin."""
    subgroup_order: dict[str, list[str]] = field(default_factory=dict)
    """For each of those columns, its subgroups in the order in which to list them."""
    set_aside: dict[str, int] = field(default_factory=dict)
    test_has_returning: bool = False
    """As in `Unseen`."""


@dataclass(frozen=True)
class Prepared:
    """The product of the step `prepare`."""

    preprocessing: Preprocessing
    training: Rows
    validation: Rows
    test: Rows
    """Empty if no domain is left out."""
    returning: Rows | None
    """Among periods, the unseen rows of people who are in training."""
    wide: list[WideFeatures]
    """Their rows are those of the four sets above, in that order."""
    summary: DataSummary
    columns: list[ColumnProfile] | None
    """For the audit. None if release 0.1.0 prepared the data."""
    test_reading: Reading | None
    """The unseen rows before they were scaled, if they have columns to audit."""
    nuisances: list[Nuisance] = field(default_factory=list)
    truth: Tensor | None = None
    """The training rows' true latents, if a benchmark knows them."""
    true_blanket: list[int] = field(default_factory=list)
    class_directions: Array | None = None
    """(columns, classes): maps scaled features to their scores for the classes' names."""

    def read_by(self, preprocessing: Preprocessing) -> Self:
        """Give the rows as a trained model reads them, with the label scores that it appends."""
        maps = preprocessing.reader.linear_maps[len(self.preprocessing.reader.linear_maps) :]
        if not maps:
            return self
        matrices = {wide.source: wide.matrix for wide in self.wide}
        scores = np.hstack([linear(matrices[linear.source]) for linear in maps])
        changes: dict[str, Any] = {"preprocessing": preprocessing}
        for part in ("training", "validation", "test", "returning"):
            if (rows := getattr(self, part)) is None:
                continue
            own, scores = np.split(scores, [len(rows)])
            changes[part] = rows.with_x(torch.cat([rows.x, torch.from_numpy(own).float()], 1))
            if part == "test" and self.test_reading:
                values = np.hstack([self.test_reading.values, own])
                changes["test_reading"] = replace(self.test_reading, values=values)
        return replace(self, **changes)


_CLASSES = Preprocessing, Rows, Hints, WideFeatures, DataSummary, Reading, Unknown, Nuisance, Probe
PREPARED = Record("prepare", Prepared, (*_CLASSES, *PROFILE_CLASSES))


@dataclass(frozen=True)
class SplitData:
    """A data set whose rows are split and whose labels are coded. No input has been read yet."""

    dataset: Dataset
    setup: Setup
    reader: Reader
    """It is not fitted yet."""
    target: Target
    training: Rows
    validation: Rows
    unseen: splits.Unseen

    def inputs_of(self, rows: Rows) -> Inputs:
        return take(self.dataset.x, rows.origin.numpy())

    def pretrained_rows(self) -> tuple[Rows, Rows]:
        """Read the training and validation rows with a backbone that is not fine-tuned yet."""
        training, validation = (
            self.reader.read(self.inputs_of(rows), self.setup.params.device).values
            for rows in (self.training, self.validation)
        )
        scaler, _ = Scaler.fit(training, False, self.training.group.numpy())
        return self.training.with_x(scaler(training)), self.validation.with_x(scaler(validation))


def prepare(dataset: Dataset, params: Params, backbone: nn.Module | None = None) -> Prepared:
    """Turn a data set into scaled training, validation and test rows."""
    return read_rows(split_data(dataset, params, backbone))


def split_data(dataset: Dataset, params: Params, backbone: nn.Module | None = None) -> SplitData:
    """Skip the unusable rows, code the labels, and deal the rows into their sets."""
    test_domains, in_time = splits.unseen_domains(dataset, params.data), params.data.time_ordered
    if params.evaluation.by and dataset.subgroups is None:
        if not isinstance(dataset.x, pd.DataFrame):
            raise InputError("evaluation.by names a column, and this data is not a table.")
        subgroups = subgroups_in(dataset.x, params.evaluation.by, params.data.categorical)
        dataset = replace(dataset, subgroups=subgroups)
    if in_time:
        dataset = splits.without_later_periods(dataset, test_domains)
    # Bad labels are refused before a backbone is loaded.
    fit_target(dataset, test_domains, params.data)
    setup = Setup(_for_features(params, dataset), backbone, dataset.ignored)
    reader = reader_class(kind_of(dataset.x)).start(dataset.x, setup)
    dataset = reader.usable(dataset, params.device)
    dataset, target, limits = fit_labels(dataset, test_domains, params.data)

    label_range = None if limits is None else target.encode(limits).tolist()
    hints = Hints(label_range=label_range, time_ordered=in_time)
    seen = _labelled(dataset, splits.seen_rows(dataset, test_domains), target, hints)
    copies = copy_numbers(dataset, seen.origin.numpy(), params.data, target.classes is None)
    unseen = splits.unseen_rows(dataset, seen.origin.numpy(), copies, in_time)
    if dataset.group is None:  # Copies of a row stay in one fold, and count once.
        own = np.where(copies < 0, -1 - np.arange(len(copies)), copies)[seen.origin.numpy()]
        seen = replace(seen, group=torch.tensor(group_numbers(own, len(own))))
    held = splits.validation_rows(seen, params.data.validation, params.seed)
    training, validation = (seen.take(torch.from_numpy(mask)) for mask in (~held, held))
    if len(training.group.unique()) < 2:
        raise InputError("All training rows are in one group, so none can be held out.")
    return SplitData(dataset, setup, reader, target, training.clipped(), validation, unseen)


def read_rows(data: SplitData, weight: Tensor | None = None) -> Prepared:
    """Fit the reader and the scaler on the training rows, and read every set of rows with them.

    `weight` takes the place of the training rows' own while a backbone is fine-tuned.
    """
    dataset, setup, training = data.dataset, data.setup, data.training
    labels = training if weight is None else replace(training, weight=weight)
    reader, reading = data.reader.fit(data.inputs_of(training), labels, setup)
    hints, split = reader.hints(reading.values, setup), training.hints
    hints = replace(hints, label_range=split.label_range, time_ordered=split.time_ordered)
    scaler, codes = Scaler.fit(reading.values, hints.channels is not None, training.group.numpy())
    preprocessing = Preprocessing(reader, scaler, data.target)
    training = replace(training, x=scaler(reading.values), hints=hints)
    column_notes = zero_notes(reading.values, training, reader)
    column_notes += training_notes(training, reader, codes)
    columns = profile_columns(reader, reading, training)
    remarks, wide = dict(reading.notes), [reading.wide]
    empty = [empty_cells(reader, reading, training)]
    del reading  # The unscaled values of images are large.

    def scaled(rows: Rows) -> tuple[Rows, Reading]:
        x, reading = preprocessing.inputs(data.inputs_of(rows), setup.params.device)
        if len(rows):
            wide.append(reading.wide)
        return replace(rows, x=x, hints=hints), reading

    validation, validation_reading = scaled(data.validation)
    test, test_reading = scaled(_labelled(dataset, data.unseen.scored, data.target, hints))
    returning = None
    if len(data.unseen.returning):
        returning, _ = scaled(_labelled(dataset, data.unseen.returning, data.target, hints))
    for rows, own in ((validation, validation_reading), (test, test_reading)):
        for topic, note in own.notes.items():
            remarks.setdefault(topic, note)
        empty.append(empty_cells(reader, own, rows))

    notes = [*dataset.notes, *_idle_params(reader, setup.params), *remarks.values(), *column_notes]
    names_concept = any(map(is_concept, setup.params.data.nuisance))
    if len(training.domains) == 1 and dataset.nuisance is None and not names_concept:
        notes.append(ONE_DOMAIN_WARNING)
    if test.classes and (new := int((test.y >= test.classes).sum())):
        notes.append(f"{new:,} unseen rows have a class that training lacks. They count as errors.")
    subgroups = dict(pd.DataFrame(dataset.subgroups).astype("category").items())
    text_step = (len(training) - 1) // KEPT_TEXTS + 1
    summary = DataSummary(
        rows=len(dataset.y),
        skipped=dataset.skipped,
        notes=notes,
        paths=reader.pictures(dataset.x),
        missing=missing_by_domain(empty),
        texts=reader.texts(take(dataset.x, training.origin[::text_step].numpy())),
        text_step=text_step,
        subgroups={name: cells.tolist() for name, cells in subgroups.items()},
        subgroup_order={name: list(cells.cat.categories) for name, cells in subgroups.items()},
        set_aside=data.unseen.set_aside,
        test_has_returning=data.unseen.has_returning,
    )
    truth = None
    if dataset.truth is not None and dataset.true_blanket:
        truth = torch.tensor(dataset.truth[training.origin.numpy()], dtype=torch.float32)
    return Prepared(
        preprocessing,
        training,
        validation,
        test,
        returning,
        wide=[_scaled_topics(stacked(parts), scaler) for parts in zip(*wide, strict=True)],
        summary=summary,
        columns=covering(columns, validation_reading),
        test_reading=test_reading.take(np.arange(len(test))) if columns else None,
        truth=truth,
        true_blanket=list(dataset.true_blanket),
    )


def _scaled_topics(wide: WideFeatures, scaler: Scaler) -> WideFeatures:
    if wide.topic_weights is None:
        return wide
    return replace(wide, topic_weights=wide.topic_weights * scaler.factor.numpy()[wide.topics])


def _for_features(params: Params, dataset: Dataset) -> Params:
    """Take the nuisances out of data.categorical, since no reader is given their columns."""
    nuisance = Names("column", [] if dataset.nuisance is None else dataset.nuisance.columns)
    table = dataset.x if isinstance(dataset.x, pd.DataFrame) else pd.DataFrame()
    features = Names("column", set(map(str, table.columns)).difference(dataset.ignored))
    codes = tuple(n for n in params.data.categorical if features.get(n) or not nuisance.get(n))
    return replace(params, data=replace(params.data, categorical=codes))


def _labelled(dataset: Dataset, origin: Array, target: Target, hints: Hints) -> Rows:
    """Take those rows of the data set, as yet without their inputs."""
    names = splits.domain_names(dataset)
    order = in_time_order(names, dataset.periods) if hints.time_ordered else sorted(set(names))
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
        weight=normalised_weights(None if dataset.weight is None else dataset.weight[origin]),
        hints=hints,
    )


def _idle_params(reader: Reader, params: Params) -> list[str]:
    """Name the parameters that were set for another kind of input."""
    given, defaults = flatten(params), flatten(Params())
    others = [key for key in given if key.startswith("images.") and reader.kind != "images"]
    if reader.kind != "table":
        others += ["data.categorical", "data.drop", "data.keep", "data.text", "data.text_backbone"]
    idle = sorted(key for key in others if given[key] != defaults[key])
    return [f"These have no effect on this kind of input: {listing(idle)}."] if idle else []
