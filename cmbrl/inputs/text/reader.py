"""The text columns of a table, and the pretrained sentence encoder that they share.

Each text has two matrices of features: the TF-IDF of its *words*, and its sentence vector, the
*meaning*. Its columns are linear maps of those. At first they are the topics alone, and a trained
model also has the label scores of Phase III.

sentence-transformers takes seconds to import, so it is imported where it is used.
"""

import copy
import hashlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from cmbrl.errors import InputError
from cmbrl.inputs import hub
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.reader import Reading, Setup
from cmbrl.inputs.text.words import TOKENS
from cmbrl.inputs.wide import LinearMap, Matrix, WideFeatures, common_columns, fit_topics, people_of
from cmbrl.storage.files import write_json
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.storage.records import Trust
from cmbrl.utils.plugins import import_path_of, one_line
from cmbrl.utils.privacy import MIN_PEOPLE
from cmbrl.utils.progress import progress
from cmbrl.utils.rows import Rows
from cmbrl.utils.runtime import resolve_device

WORDS, MEANING = 0, 1
"""The matrices of the text column number i are the sources 2 i + WORDS and 2 i + MEANING."""
BUCKETS = 2**22
SAFE_MODULES = (
    *("Transformer", "CLIPModel", "StaticEmbedding", "WeightedLayerPooling", "Pooling"),
    *("Dense", "Dropout", "LayerNorm", "Normalize"),
)
"""The modules of sentence-transformers whose settings cannot name a class to import."""
SAFE_ARGUMENTS = {"add_pooling_layer", "dtype", "torch_dtype", "output_hidden_states"}
DEFAULT_MODULES = [
    {"type": "sentence_transformers.Transformer", "path": ""},
    {"type": "sentence_transformers.Pooling", "path": "1_Pooling"},
]
DEFAULT_TOKENS = 512
CHARACTERS_PER_TOKEN = 20
"""More than any language needs. A long text is cut by this, so that its rest is not tokenised."""


@dataclass(frozen=True)
class EncoderSpec:
    name: str
    library: Literal["sentence-transformers", "module"] = "sentence-transformers"
    defaults: dict[str, Any] = field(default_factory=dict)
    """A `max_seq_length` and a `pooling_mode`, for an encoder whose own files have none."""


class SentenceEncoder(hub.Backbone):
    """A SentenceTransformer, or a user's module that maps a list of strings to vectors."""

    record = "encoder"
    spec_class = EncoderSpec

    @classmethod
    def of(cls, given: Any) -> Self:
        """Load a model from the hub or a folder, or copy a module.

        That may be a SentenceTransformer, a transformers model, or any that reads strings.
        """
        if isinstance(given, str):
            folder = hub.model_folder(given)
            spec = EncoderSpec(folder.name if folder == Path(given).expanduser() else given)
            with hub.loading(spec.name):
                return cls(spec, cls.load_network(spec, folder, {}))
        spec = EncoderSpec(import_path_of(given))
        if not hasattr(given, "save_pretrained"):
            return cls(replace(spec, library="module"), copy.deepcopy(given))
        from transformers import AutoTokenizer, PreTrainedModel

        with tempfile.TemporaryDirectory() as scratch, hub.loading(spec.name):
            if not isinstance(given, PreTrainedModel):
                _save_sentence_transformer(given, Path(scratch))
            elif not given.name_or_path:
                raise ValueError("it has no tokenizer. Give its folder instead")
            else:
                origin = hub.model_folder(given.name_or_path)
                for part in (given, AutoTokenizer.from_pretrained(origin, trust_remote_code=False)):
                    hub.save_pretrained(part, Path(scratch))
            return cls(spec, cls.load_network(spec, Path(scratch), {}))

    def save_network(self, folder: Path) -> hub.Weights:
        _save_sentence_transformer(self.network, folder)
        return {}

    @staticmethod
    def load_network(spec: EncoderSpec, folder: Path, weights: hub.Weights) -> nn.Module:
        """Check and load the folder's modules one by one.

        `SentenceTransformer(folder)` would open pickled weights, import the classes that the folder
        names, and fill in missing weights at random.
        """
        from sentence_transformers import SentenceTransformer

        listed = hub.read_settings(folder / "modules.json")
        modules: list[Any] = []
        with hub.quiet_transformers():
            for entry in listed or DEFAULT_MODULES:
                modules.append(_load_part(folder, entry, modules, spec.defaults))
        settings = hub.read_settings(folder / "config_sentence_transformers.json")
        options = {k: settings.get(k) for k in ("prompts", "default_prompt_name", "truncate_dim")}
        encoder = SentenceTransformer(modules=modules, device="cpu", **options).float()
        if not listed and not modules[0].load_config(str(folder)).get("max_seq_length"):
            encoder.max_seq_length = min(encoder.max_seq_length or DEFAULT_TOKENS, DEFAULT_TOKENS)
        return encoder

    @torch.no_grad()
    def embed(self, texts: Sequence[str], device: torch.device) -> Tensor:
        """Compute a vector of length 1 for each text, or take it from the cache."""

        def compute(missing: list[str]) -> Iterator[dict[str, Tensor]]:
            missing = sorted(missing, key=lambda text: (len(text), text))  # For less padding.
            size = hub.BATCH_SIZE[device.type]
            self.to(device)
            for start in progress(range(0, len(missing), size), "Reading texts", "batch"):
                batch = missing[start : start + size]
                yield dict(zip(batch, normalize(self(batch)).cpu(), strict=True))

        keys = {text: hashlib.sha256(text.encode()).digest() for text in texts}
        vectors = self.cached(keys, compute)
        return torch.stack([vectors[text] for text in texts])

    def forward(self, texts: list[str]) -> Tensor:
        try:
            if not self.from_library:
                return torch.as_tensor(self.network(texts)).float().view(len(texts), -1)
            end = CHARACTERS_PER_TOKEN * self.network.max_seq_length
            starts = [text[:end] if len(text) > end else text for text in texts]  # end may be inf.
            return self.network.encode(
                starts, batch_size=len(texts), show_progress_bar=False, convert_to_tensor=True
            )
        except Exception as error:
            raise InputError(
                f"The backbone {self.spec.name} cannot read text: {one_line(error)}."
            ) from None


def _save_sentence_transformer(encoder: Any, folder: Path) -> None:
    hub.save_pretrained(encoder, folder, create_model_card=False)
    # The library leaves lower-casing to the saved tokenizer, and BERT's does not save it.
    if getattr(encoder[0], "do_lower_case", False):
        path = folder / "sentence_bert_config.json"
        write_json(path, hub.read_settings(path) | {"do_lower_case": True})


def _load_part(
    folder: Path, entry: dict[str, Any], earlier: list[Any], defaults: dict[str, Any]
) -> nn.Module:
    """Load one entry of modules.json, unless it could run code or read outside the folder."""
    from sentence_transformers.sentence_transformer import modules

    class_name = entry["type"].rpartition(".")[2]
    path = entry["path"]
    if not entry["type"].startswith("sentence_transformers.") or class_name not in SAFE_MODULES:
        raise ValueError(f"its module {entry['type']} could run code that the folder names")
    if Path(path).anchor or ".." in Path(path).parts:
        raise ValueError(f"its module in {path} lies outside its folder")
    kind = getattr(modules, class_name)
    config = kind.load_config(str(folder), subfolder=path)
    activation = config.get("activation_function", "torch.nn.")
    if not activation.startswith("torch.nn."):
        raise ValueError(f"its activation {activation} is not one of torch.nn")
    hub.refuse_pickles(folder / path)
    if not issubclass(kind, modules.Transformer):
        initial = {}
        if kind is modules.Pooling:
            initial["embedding_dimension"] = earlier[-1].get_embedding_dimension()
            initial["pooling_mode"] = defaults.get("pooling_mode", "mean")
        return kind.load(str(folder), subfolder=path, init_defaults=initial)

    for key in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        if others := sorted(config.get(key, {}).keys() - SAFE_ARGUMENTS):
            raise ValueError(f"its {key} sets {others[0]}, which could load other files or code")
    module = kind.load(
        str(folder),
        subfolder=path,
        trust_remote_code=False,
        model_kwargs={"use_safetensors": True},
        init_defaults={"max_seq_length": defaults.get("max_seq_length")},
    )
    # Only transformers' own loader reports missing weights.
    hub.load_pretrained(type(module.model), folder / path, module.model.config)
    return module


def word_counts(texts: Sequence[str]) -> Matrix:
    """Count words and pairs of words, by their hashes. Whoever guesses a word can look it up."""
    from scipy.sparse import csr_array
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(
        n_features=BUCKETS,
        token_pattern=TOKENS,
        ngram_range=(1, 2),
        alternate_sign=False,
        norm=None,
    )
    return csr_array(vectorizer.transform(texts))


@dataclass(frozen=True)
class Vocabulary:
    """The words that `MIN_PEOPLE` people or more used in training."""

    buckets: Array
    """Their hashes."""
    idf: Array

    def tf_idf(self, counts: Matrix) -> Matrix:
        """Weight the counts of these words sublinearly, and scale each row to length 1."""
        matrix = counts[:, self.buckets]
        matrix.data = (1 + np.log(matrix.data)) * self.idf[matrix.indices]
        lengths = np.sqrt((matrix * matrix).sum(axis=1))
        matrix.data /= np.repeat(lengths, np.diff(matrix.indptr))
        return matrix


@dataclass(frozen=True)
class TextColumns:
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    """By the name of the column."""
    encoder: SentenceEncoder | None = None
    """None if the words alone are read. The topics then come from the words."""
    maps: list[LinearMap] = field(default_factory=list)

    @classmethod
    def fit(
        cls, columns: Mapping[str, list[str]], labels: Rows, setup: Setup
    ) -> tuple[Self, Reading]:
        """Learn each column's vocabulary and topics, and read these rows."""
        if blank := [name for name, texts in columns.items() if len(set(texts)) < 2]:
            raise InputError(f"The text column {blank[0]!r} is empty or constant. Leave it out.")
        if not columns:
            return cls(), Reading(np.empty((len(labels), 0)))
        given = hub.chosen_backbone(setup.backbone, setup.params.data.text_backbone)
        fitted = cls(encoder=None if given is None else SentenceEncoder.of(given))
        matrices: dict[int, Matrix] = {}
        for name, texts in columns.items():
            counts = word_counts(texts)
            person = people_of(counts, labels)
            buckets = common_columns(counts, person)
            if person.max() + 1 < MIN_PEOPLE or not (fitted.encoder or len(buckets)):
                raise InputError(
                    f"No word of the text column {name!r} is used by {MIN_PEOPLE} people or more "
                    "(groups, or else different texts), and a model stores no rarer one. Give more "
                    "rows or smaller groups, or leave the column out."
                )
            idf = 1 + np.log(len(texts) / np.bincount(counts[:, buckets].indices))
            fitted.vocabularies[name] = Vocabulary(buckets, idf)
            matrices |= fitted._matrices(name, texts, counts, setup.params.device)
            last = max(matrices)
            topics = fit_topics("topic", last, matrices[last], labels, person, setup.params.seed)
            fitted.maps.append(topics)
        return fitted, fitted._reading(matrices, len(labels))

    def read(self, columns: Mapping[str, list[str]], rows: int, device: str) -> Reading:
        """Compute the values of these columns. Those of any other text column stay unknown."""
        matrices: dict[int, Matrix] = {}
        for name, texts in columns.items():
            matrices |= self._matrices(name, texts, word_counts(texts), device)
        return self._reading(matrices, rows)

    def with_scores(self, maps: Sequence[LinearMap]) -> Self:
        return replace(self, maps=[*self.maps, *maps])

    def parts(self) -> list[tuple[str, list[str]]]:
        """List each map's text column, and the names of its values."""
        parts = []
        for linear in self.maps:
            column = list(self.vocabularies)[(linear.source or 0) // 2]
            parts.append((column, [f"{column}: {name}" for name in linear.names]))
        return parts

    def _matrices(
        self, name: str, texts: list[str], counts: Matrix, device: str
    ) -> dict[int, Matrix]:
        first = 2 * list(self.vocabularies).index(name)
        found: dict[int, Matrix] = {first + WORDS: self.vocabularies[name].tf_idf(counts)}
        if self.encoder is not None:
            found[first + MEANING] = self.encoder.embed(texts, resolve_device(device)).numpy()
        return found

    def _reading(self, matrices: Mapping[Any, Matrix], rows: int) -> Reading:
        blocks, wide = [], []
        for linear in self.maps:
            if linear.source in matrices:
                blocks.append(linear(matrices[linear.source].astype(float)))
            else:
                blocks.append(np.full((rows, len(linear.names)), np.nan))
        owners = [column for column, names in self.parts() for _ in names]
        for source, matrix in matrices.items():
            column, name = list(self.vocabularies)[source // 2], ("words", "meaning")[source % 2]
            topics = [i for i in range(-len(owners), 0) if owners[i] == column]
            weights = next((own.weights for own in self.maps if own.source == source), None)
            wide.append(WideFeatures(name, source, matrix, topics, weights))
        return Reading(np.hstack(blocks), wide=wide)

    def save(self, folder: Path) -> list[str]:
        """Write the files, and return the columns' names for `load`."""
        if words := list(self.vocabularies.values()):
            has_encoder = self.encoder is not None
            save_parts(folder, "text", vocabularies=words, maps=self.maps, encoder=has_encoder)
        if self.encoder is not None:
            self.encoder.save(folder)
        return list(self.vocabularies)

    @classmethod
    def load(cls, folder: Path, names: list[str], trust: Trust) -> Self:
        if not names:
            return cls()
        parts = load_parts(folder, "text", (Vocabulary, LinearMap), required=True)
        encoder = SentenceEncoder.load(folder, trust) if parts["encoder"] else None
        return cls(dict(zip(names, parts["vocabularies"], strict=True)), encoder, parts["maps"])
