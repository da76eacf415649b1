"""Score photographs against phrases, with a vision-language model (SigLIP, Zhai et al. 2023).

Its text tower is needed only here. A trained model does not store it.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cmbrl.errors import InputError
from cmbrl.inputs import hub
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.images.backbone import ImageBackbone, find_weights, load_backbone
from cmbrl.inputs.images.decode import ImageLoader
from cmbrl.inputs.images.reader import ImageReader
from cmbrl.inputs.preprocessing import Preprocessing
from cmbrl.inputs.reader import Reader
from cmbrl.io.cells import Names
from cmbrl.params.concepts import Concept, parse_concepts
from cmbrl.params.schema import SIGLIP, Params
from cmbrl.utils.progress import progress
from cmbrl.utils.runtime import resolve_device

TEMPLATE = "a photo of {}."


def vocabulary() -> list[str]:
    """List the general phrases for photographs, which a language model wrote."""
    lines = files(__package__).joinpath("vocabulary.txt").read_text("utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def phrase_model_name(params: Params) -> str | None:
    """Name the model for phrases beside a backbone that reads none. It is fetched only if asked."""
    choice, backbone = params.images.phrase_model, params.images.backbone
    if choice != "auto":
        return None if choice.strip().lower() == "none" else choice
    names_one = any(isinstance(own, Concept) for own in parse_concepts(params.data.nuisance))
    is_asked = names_one or params.evaluation.phrases
    return SIGLIP if is_asked and backbone.strip().lower() != "none" else None


@dataclass(frozen=True)
class PhraseModel:
    weights: Path
    """The file of both towers."""
    device: torch.device
    backbone: ImageBackbone | None
    """The image tower, if it is the backbone, whose features are known for every row."""

    @classmethod
    def beside(cls, reader: Reader, params: Params) -> Self | None:
        """Find the model that scores these images: their backbone, if that reads phrases."""
        if not isinstance(reader, ImageReader):
            return None
        device, backbone = resolve_device(params.device), reader.backbone
        if params.images.phrase_model == "auto" and backbone and backbone.is_siglip:
            name, weights = find_weights(params.images.backbone)
            if name == backbone.spec.name and _has_both_towers(weights):
                return cls(weights, device, None if reader.fine_tuned else backbone)
        if (other := phrase_model_name(params)) is None:
            return None
        if not _has_both_towers(weights := find_weights(other)[1]):
            raise InputError(f"images.phrase_model must be a SigLIP model, and {other} is not.")
        return cls(weights, device, None)

    def scores(self, paths: Sequence[str], phrases: Sequence[str]) -> Array:
        """Give each image's cosine with each phrase, less its mean cosine with the vocabulary."""
        images = normalize(self._image_tower.embed(ImageLoader(paths), self.device))
        return (images @ (self.vectors(phrases) - self.vectors(vocabulary()).mean(0)).T).numpy()

    @cached_property
    def _image_tower(self) -> ImageBackbone:
        return self.backbone or load_backbone(str(self.weights))

    @torch.no_grad()
    def vectors(self, phrases: Sequence[str]) -> Tensor:
        """Compute a vector of length 1 for each phrase, or take it from the cache."""
        keys = {phrase: TEMPLATE.format(phrase.lower()).encode() for phrase in phrases}
        file = self.weights.resolve(), self.weights.stat().st_size, self.weights.stat().st_mtime_ns
        found = hub.cached(hashlib.sha256(repr(file).encode()).hexdigest(), keys, self._encode)
        return normalize(torch.stack([found[phrase] for phrase in phrases]))

    def _encode(self, phrases: list[str]) -> Iterator[dict[str, Tensor]]:
        if not phrases:
            return
        from transformers import PreTrainedTokenizerFast, SiglipTextModel

        folder, size = self.weights.parent, hub.BATCH_SIZE[self.device.type]
        with hub.loading(folder.name), hub.quiet_transformers():
            tower = hub.load_pretrained(SiglipTextModel, folder)[0].to(self.device)
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        # SigLIP reads its last token, and was trained with every text padded to the full length.
        tokens = tokenizer(
            [TEMPLATE.format(phrase.lower()) for phrase in phrases],
            padding="max_length",
            truncation=True,
            max_length=tower.config.max_position_embeddings,
            return_tensors="pt",
        ).input_ids
        for start in progress(range(0, len(phrases), size), "Reading phrases", "batch"):
            vectors = tower(tokens[start : start + size].to(self.device)).pooler_output.cpu()
            yield dict(zip(phrases[start : start + size], vectors, strict=True))


def class_directions(preprocessing: Preprocessing, params: Params) -> Array | None:
    """Map the scaled features to their scores for the classes' names, if the backbone reads those.

    A class is named by data.class_names, or else by its label. Numbers are no names.
    """
    labels = [str(label) for label in preprocessing.target.labels or []]
    model = PhraseModel.beside(preprocessing.reader, params)
    given = {Names("class", labels).find(key): str(name) for key, name in params.data.class_names}
    names = [given.get(label, label.replace("_", " ")) for label in labels]
    if not (model and model.backbone and names and all(re.search(r"[^\W\d]", n) for n in names)):
        return None
    vectors, factor = model.vectors(names).double(), preprocessing.scaler.factor[:, None]
    return torch.where(factor > 0, (vectors - vectors.mean(0)).T / factor, 0).float().numpy()


def _has_both_towers(weights: Path) -> bool:
    return bool(hub.read_settings(weights.with_name("config.json")).get("model_type") == "siglip")
