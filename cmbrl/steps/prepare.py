"""Read the data, split it, fit the preprocessing, and estimate the nuisances."""

from dataclasses import replace

import pandas as pd

from cmbrl.concepts.nuisances import (
    check_concepts,
    labelled_concepts,
    measured_columns,
    phrase_columns,
)
from cmbrl.concepts.phrases import class_directions
from cmbrl.datasets.sources import load_dataset
from cmbrl.inputs.prepare import PREPARED, Prepared, SplitData, read_rows, split_data
from cmbrl.inputs.reader import Reader
from cmbrl.params.concepts import parse_concepts
from cmbrl.shortcuts.nuisance import balancing_for, read_nuisance, with_estimates
from cmbrl.steps.job import Job
from cmbrl.utils.nuisance import Nuisance
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import one_thread, resolve_device

RECORD = PREPARED


def run(job: Job) -> Prepared:
    params = job.params
    resolve_device(params.device)
    if job.dataset is None:
        dataset = load_dataset(params.data, params.seed, params.evaluation.by)
    else:
        dataset = job.dataset()
    check_concepts(dataset, params)
    prepared, notes = read_with_nuisances(split_data(dataset, params, job.backbone))
    return replace(
        prepared,
        summary=replace(prepared.summary, notes=prepared.summary.notes + notes),
        class_directions=class_directions(prepared.preprocessing, params),
    )


def read_with_nuisances(data: SplitData) -> tuple[Prepared, list[str]]:
    """Read the rows, and measure or estimate each nuisance in them. Also gives notes on those."""
    params = data.setup.params
    given = pd.DataFrame(data.dataset.nuisance).reset_index(drop=True)
    labels = [str(label) for label in data.target.labels or []]

    def read(table: pd.DataFrame) -> list[Nuisance]:
        splits = data.training, data.validation
        return [read_nuisance(str(name), own, *splits, labels) for name, own in table.items()]

    def estimated(
        reader: Reader, training: Rows, validation: Rows
    ) -> tuple[list[Nuisance], list[str]]:
        phrases = read(phrase_columns(data, reader))
        pairs = labelled_concepts(given, params)
        return with_estimates(
            [*nuisances, *phrases], pairs, training, validation, labels, params.seed
        )

    nuisances = read(given) + read(measured_columns(data))  # A bad one is refused before any work.
    if data.reader.fine_tuned and (nuisances or parse_concepts(params.data.nuisance)):
        # A backbone is fine-tuned under the weights that remove the nuisances. So they are
        # estimated first, from its pretrained features.
        training, validation = data.pretrained_rows()
        nuisances, notes = estimated(data.reader, training, validation)
        with one_thread():
            weight = balancing_for(nuisances, training)(training).weight
        prepared = read_rows(data, weight)
    else:
        prepared = read_rows(data)
        reader = prepared.preprocessing.reader
        nuisances, notes = estimated(reader, prepared.training, prepared.validation)
    return replace(prepared, nuisances=nuisances), notes
