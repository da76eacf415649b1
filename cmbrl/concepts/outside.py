"""Measure concepts in the inputs of another model, and cut the rows into groups by each."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from cmbrl.concepts import scores
from cmbrl.concepts.nuisances import check_concepts, joined_texts
from cmbrl.concepts.reliance import ConceptShare
from cmbrl.concepts.training import MAX_IMAGES, MAX_ROWS, MeasuredRows
from cmbrl.inputs.dataset import Array, Dataset, ImageFiles
from cmbrl.inputs.prepare import Prepared, read_rows, split_data
from cmbrl.inputs.reader import Field
from cmbrl.inputs.roles import subgroups_in
from cmbrl.inputs.splits import domain_names
from cmbrl.inputs.text.words import pattern_of
from cmbrl.io.arrays import is_sparse
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import numpy_generator

EMBEDDING_WIDTH = 32
"""More columns than this, whose names differ only by a number, are an embedding."""


@dataclass(frozen=True)
class OutsideConcepts:
    """The concepts in a sample of a data set's rows."""

    dataset: Dataset
    attributes: pd.DataFrame
    """Categoricals, with a row for each of the data set's."""
    params: Params
    prepared: Prepared
    measured: MeasuredRows
    positions: Array
    """Where the measured rows are in the data set."""
    notes: list[str]
    """On the images and columns that could not be read."""

    @classmethod
    def of(cls, dataset: Dataset, attributes: pd.DataFrame, params: Params) -> Self:
        params = override(params, {"data": _unlabelled(params)})
        check_concepts(dataset, params)
        limit = MAX_IMAGES if isinstance(dataset.x, ImageFiles) else MAX_ROWS
        chosen = numpy_generator(params.seed, "examined").permutation(len(dataset.y))[:limit]
        sample = replace(dataset, position=None, positive=None, notes=[]).subset(np.sort(chosen))
        # The readers ask for labels, but no concept depends on them.
        data = split_data(replace(sample, y=np.arange(len(chosen)) % 2), params)
        prepared = read_rows(data)
        fields = [f for f in prepared.preprocessing.reader.fields if f.name not in attributes]
        if len(attributes.columns) and _are_embedding(fields):
            fields = []  # Together they hold every attribute, and would hide it.
        measured = MeasuredRows.of(prepared, prepared.training, fields, params)
        positions = data.dataset.positions[measured.rows.origin.numpy()]
        concepts = list(measured.concepts)
        for name in attributes:
            codes = attributes[name].cat.codes.to_numpy()[positions]
            concepts += scores.category(name, "attribute", name, codes)
        measured = replace(measured, concepts=concepts)
        left_out = [note for note in prepared.summary.notes if note.startswith("Left out")]
        notes = [*data.dataset.notes, *left_out]
        return cls(dataset, attributes, params, prepared, measured, positions, notes)

    def reliance_of(self, predicted: Rows, classes: list[str] | None) -> list[ConceptShare]:
        """Find what the outputs in `predicted.x` rely on. It has all the data set's rows."""
        sample = self.measured.rows.with_x(predicted.x[torch.from_numpy(self.positions)])
        return replace(self.measured, classes=classes).reliance_of(sample)

    def values_of(self, name: str, kind: str, nuisance: str) -> pd.Series:
        """Name each row's group by a concept. What takes time to measure is known in the sample."""
        x: Any = self.dataset.x
        match kind:
            case "attribute":
                return self.attributes[name]
            case "domain":
                return pd.Series(domain_names(self.dataset))
            case "word":
                matches = map(pattern_of([name]).search, joined_texts(self.dataset, self.params))
                return pd.Series(np.where(list(map(bool, matches)), "used", "not used"))
            case "column":
                if not isinstance(x, pd.DataFrame):
                    column = x[:, [int(name.removeprefix("x"))]]
                    x = pd.DataFrame(column.toarray() if is_sparse(x) else column, columns=[name])
                return subgroups_in(x, [name], self.params.data.categorical)[name]
        amounts = self.measured.amounts(nuisance)
        values = pd.Series(np.where(amounts > _otsu(amounts), "more", "less"), self.positions)
        return values.reindex(range(len(self.dataset.y)))


def _unlabelled(params: Params) -> dict[str, object]:
    """Give the keys of `data` under which all rows are read, by no network that is not needed."""
    encoder = params.data.text_backbone if params.evaluation.phrases else "none"
    labels = {"task": "classification", "positive": None, "nuisance": ()}
    return labels | {"validation": 0, "test_domain": None, "text_backbone": encoder}


def _are_embedding(fields: list[Field]) -> bool:
    stems = {re.sub("[0-9]+", "", field.name) for field in fields}
    return len(fields) > EMBEDDING_WIDTH and len(stems) == 1


def _otsu(values: Array) -> float:
    """Find the cut that leaves the least variance within its two sides (Otsu's method)."""
    ordered, below = np.sort(values), np.arange(1, len(values))
    sums = (ordered - ordered.mean()).cumsum()[:-1]
    return float(ordered[np.argmax(sums**2 / (below * (len(values) - below)))])
