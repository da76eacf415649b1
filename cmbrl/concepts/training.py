"""Measure every concept that applies to a model's training rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from cmbrl.concepts import properties, scores
from cmbrl.concepts.phrases import PhraseModel, vocabulary
from cmbrl.concepts.reliance import ConceptShare, find_reliance
from cmbrl.concepts.scores import Scored
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.prepare import Prepared
from cmbrl.inputs.reader import Field
from cmbrl.inputs.tables.reader import TableReader
from cmbrl.inputs.text.words import without
from cmbrl.params.schema import Params
from cmbrl.utils.groups import Design
from cmbrl.utils.outputs import as_array
from cmbrl.utils.rows import Rows, positions
from cmbrl.utils.runtime import torch_generator

MAX_ROWS, MAX_IMAGES, MAX_IMAGES_AGAIN = 5_000, 2_000, 500
"""The last holds where a second network must read the images."""


@dataclass(frozen=True)
class MeasuredRows:
    """A sample of the training rows, and the concepts in them."""

    rows: Rows
    concepts: list[Scored]
    classes: list[str] | None

    @classmethod
    def of(cls, prepared: Prepared, held_out: Rows, fields: list[Field], params: Params) -> Self:
        """Sample among the held-out rows. `fields` are the columns that the model reads."""
        summary, training = prepared.summary, prepared.training
        reader = prepared.preprocessing.reader
        phrase_model = PhraseModel.beside(reader, params)
        limit = MAX_ROWS if summary.paths is None else MAX_IMAGES
        if phrase_model and phrase_model.backbone is None:
            limit = MAX_IMAGES_AGAIN
        chosen = torch.arange(0, len(training), summary.text_step if summary.texts else 1)
        chosen = chosen[torch.isin(training.origin[chosen], held_out.origin)]
        order = torch.randperm(len(chosen), generator=torch_generator(params.seed, "concepts"))
        chosen = chosen[order[:limit]]
        rows = training.take(chosen)

        concepts = scores.domain(rows.u.numpy())
        if summary.paths is not None:
            paths = [summary.paths[origin] for origin in rows.origin.tolist()]
            concepts += scores.properties(properties.of_files(paths))
            if phrase_model:
                phrases = list(dict.fromkeys([*params.evaluation.phrases, *vocabulary()]))
                concepts += scores.phrases(phrases, phrase_model.scores(paths, phrases))
        elif shape := reader.image_shape:
            pixels = prepared.preprocessing.scaler.undo(rows.x).numpy().reshape(-1, *shape)
            concepts += scores.properties(properties.of_pixels(pixels))
        elif rows.hints.channels is None:
            concepts += scores.columns(rows.x.numpy(), [f for f in fields if f.kind != "text"])
        if read := [summary.texts[field.name] for field in fields if field.kind == "text"]:
            assert isinstance(reader, TableReader)
            kept = (chosen // summary.text_step).tolist()
            texts = without(reader.text.hidden, ["\n".join(own[i] for own in read) for i in kept])
            concepts += scores.words(texts, rows)
            concepts += scores.properties({"length": scores.length(texts)})
            if phrases := list(params.evaluation.phrases):
                similarities = scores.similarities(reader.text, texts, phrases, params.device)
                concepts += scores.phrases(phrases, similarities)
        labels = prepared.preprocessing.target.labels
        return cls(rows, concepts, labels and list(map(str, labels)))

    def reliance_of(self, predicted: Rows) -> list[ConceptShare]:
        """Find what the outputs in `predicted.x` rely on, under those rows' weights."""
        shared = torch.isin(self.rows.origin, predicted.origin)
        rows = predicted.take(positions(predicted.origin, self.rows.origin[shared]))
        concepts = self.concepts
        if not shared.all():
            concepts = [replace(own, values=own.values[shared.numpy()]) for own in concepts]
        return find_reliance(as_array(rows.x), concepts, Design.of_rows(rows), self.classes)

    def amounts(self, nuisance: str) -> Array:
        """Say how much of a concept each row has. For a colour, that is along its main axis."""
        concept = next(own for own in self.concepts if own.nuisance == nuisance)
        if concept.is_ordered:
            return concept.values[:, 0]
        centred = concept.values - concept.values.mean(0)
        return centred @ np.linalg.svd(centred, full_matrices=False)[2][0]
