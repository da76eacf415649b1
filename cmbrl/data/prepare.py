"""Split a data set, and fit its coding on the training rows. The unseen domain is only coded."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch

from cmbrl import limits
from cmbrl.coding.arrays import ArrayReader
from cmbrl.coding.coding import Coding
from cmbrl.coding.images import ImageReader
from cmbrl.coding.reader import Reader
from cmbrl.coding.scaler import Scaler, looks_like_pixels
from cmbrl.coding.tables import TableReader
from cmbrl.coding.target import Target
from cmbrl.data.dataset import Array, Dataset, ImageFiles, take
from cmbrl.data.rows import Rows
from cmbrl.data.splits import group_numbers, validation_mask
from cmbrl.errors import InputError
from cmbrl.params.schema import Params
from cmbrl.storage import read_record, write_record
from cmbrl.tables.cells import Names

PARTS = ("training", "validation", "test")
ONLY_DOMAIN = "all"
NAMED_PROBLEMS = 20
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


@dataclass(frozen=True)
class Prepared:
    coding: Coding
    training: Rows
    validation: Rows
    test: Rows
    """Empty if no domain is left out."""
    summary: DataSummary

    def save(self, folder: Path) -> None:
        write_record(folder, "summary", asdict(self.summary))
        self.coding.save(folder)
        for part in PARTS:
            getattr(self, part).save(folder, part)

    @classmethod
    def load(cls, folder: Path) -> Self:
        training, validation, test = (Rows.load(folder, part) for part in PARTS)
        summary = DataSummary(**read_record(folder, "summary")[0])
        return cls(Coding.load(folder), training, validation, test, summary)


def prepare(dataset: Dataset, params: Params) -> Prepared:
    test_domain = _test_domain(dataset, params.data.test_domain)
    image_reader = None
    if isinstance(dataset.x, ImageFiles):
        _seen_labels(dataset, test_domain, params)  # Refuse bad labels before the slow part.
        image_reader = ImageReader.start(dataset.x, params.images)
        problems = image_reader.unreadable(dataset.x, params.device)
        dataset = _without_unreadable(dataset, dataset.x, problems)

    target, seen = _seen_labels(dataset, test_domain, params)
    strata = seen.u if seen.classes is None else seen.u * seen.classes + seen.y
    held = validation_mask(seen.group.numpy(), strata.numpy(), params.data.validation, params.seed)
    training, validation = (seen.take(torch.from_numpy(mask)) for mask in (~held, held))
    if len(training.group.unique()) < 2:
        raise InputError("All training rows are in one group, so none can be held out.")

    x = take(dataset.x, training.origin.numpy())
    notes = list(dataset.notes)
    reader: Reader
    if isinstance(x, ImageFiles):
        assert image_reader is not None
        reader = image_reader.fit(x, training, params.images, params.seed, params.device)
    elif isinstance(x, pd.DataFrame):
        reader = TableReader.fit(x, params.data.categorical)
        notes += reader.notes
    else:
        reader = ArrayReader.fit(x)
    values = reader.read(x, params.device).values
    del x
    shape = reader.image_shape
    channels = shape[0] if shape else 1 if looks_like_pixels(values) else None
    coding = Coding(reader, Scaler.fit(values, pixels=channels is not None), target)
    named = isinstance(reader, TableReader) and channels is None
    training = replace(training, x=coding.scaler(values), channels=channels, named=named)

    def coded(rows: Rows) -> Rows:
        x, _ = coding.inputs(take(dataset.x, rows.origin.numpy()), params.device)
        return replace(rows, x=x, channels=channels, named=named)

    unseen = np.setdiff1d(np.arange(len(dataset.y)), seen.origin.numpy())
    test = _labelled(dataset, unseen, target)
    if len(seen.domains) == 1:
        notes.append(ONE_DOMAIN_WARNING)
    if target.classes and (new := int((test.y >= target.classes).sum())):
        notes.append(f"{new:,} unseen rows have a class that training lacks. They count as errors.")
    paths = list(dataset.x.paths) if isinstance(dataset.x, ImageFiles) else None
    summary = DataSummary(len(dataset.y), dataset.skipped, notes, paths)
    return Prepared(coding, training, coded(validation), coded(test), summary)


def domain_names(dataset: Dataset) -> Array:
    if dataset.domain is None:
        return np.full(len(dataset.y), ONLY_DOMAIN, dtype=object)
    codes, distinct = pd.factorize(dataset.domain)
    if (codes < 0).any():
        raise InputError(f"Row {codes.argmin()} has no domain. Give it one, or leave it out.")
    cure = "A domain is a site or source with many rows. Is this an identifier?"
    limits.refuse_above(limits.DOMAINS, len(distinct), "domains", cure)
    return np.array([str(name) for name in distinct], dtype=object)[codes]


def _test_domain(dataset: Dataset, wanted: str | None) -> str | None:
    if wanted is None:
        return dataset.test_domain
    if dataset.domain is None:
        raise InputError("A test domain needs domains. Name their column with --domain.")
    return Names("domain", sorted(set(domain_names(dataset)))).find(wanted)


def _seen_labels(dataset: Dataset, test_domain: str | None, params: Params) -> tuple[Target, Rows]:
    seen = (domain_names(dataset) != test_domain).nonzero()[0]
    if not len(seen):
        outside = "" if test_domain is None else f" outside the test domain {test_domain!r}"
        raise InputError(" ".join([f"There is no row to train on{outside}.", *dataset.notes[:3]]))
    target = Target.fit(dataset.y[seen], params.data.task)
    return target, _labelled(dataset, seen, target)


def _labelled(dataset: Dataset, origin: Array, target: Target) -> Rows:
    """Those rows of the data set, as yet without inputs."""
    u, domains = pd.factorize(domain_names(dataset)[origin], sort=True)
    group = None if dataset.group is None else dataset.group[origin]
    return Rows(
        x=torch.empty(len(origin), 0),
        y=target.encode(dataset.y[origin]),
        u=torch.tensor(u, dtype=torch.long),
        group=torch.tensor(group_numbers(group, len(origin)), dtype=torch.long),
        origin=torch.tensor(origin),
        classes=target.classes,
        domains=list(domains),
    )


def _without_unreadable(dataset: Dataset, files: ImageFiles, problems: dict[int, str]) -> Dataset:
    unreadable = np.isin(np.arange(len(files)), list(problems))
    dataset = dataset.skipping(unreadable, "whose image cannot be read")
    named = sorted(problems.items())[:NAMED_PROBLEMS]
    reasons = [f"Cannot read {files.paths[row]}: {reason}." for row, reason in named]
    return replace(dataset, notes=dataset.notes + reasons)
