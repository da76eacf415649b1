"""The backbone of text: a pretrained sentence encoder, which gives each text a vector.

sentence-transformers takes seconds to import, so it is imported where it is used.
"""

import copy
import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from cmbrl.errors import InputError
from cmbrl.inputs import hub
from cmbrl.storage.files import write_json
from cmbrl.utils.plugins import import_path_of, one_line
from cmbrl.utils.progress import progress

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
