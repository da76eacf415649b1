"""Load a sentence encoder's folder with sentence-transformers, which takes seconds to import.

`SentenceTransformer(folder)` would open pickled weights, import the classes that the folder names,
and fill in missing weights at random. So each module is checked, and then loads itself.
"""

from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from cmbrl.inputs import networks
from cmbrl.storage.files import write_json

MODULES = (
    *("Transformer", "CLIPModel", "StaticEmbedding", "WeightedLayerPooling", "Pooling"),
    *("Dense", "Dropout", "LayerNorm", "Normalize"),
)
"""Those of the library's modules whose settings name no further class."""
USUAL_MODULES = [
    {"type": "sentence_transformers.Transformer", "path": ""},
    {"type": "sentence_transformers.Pooling", "path": "1_Pooling"},
]
HARMLESS_ARGUMENTS = {"add_pooling_layer", "dtype", "torch_dtype", "output_hidden_states"}
MAX_TOKENS = 512
"""For a model whose folder sets no length."""


def load_encoder(folder: Path, name: str, defaults: dict[str, Any]) -> SentenceTransformer:
    """`defaults` may give a `max_seq_length` and a `pooling_mode`, for a folder that has none."""
    with networks.loading(name):
        listed = networks.json_in(folder / "modules.json")
        loaded: list[Any] = []
        for entry in listed or USUAL_MODULES:
            loaded.append(_load_module(folder, entry, loaded, defaults))
        settings = networks.json_in(folder / "config_sentence_transformers.json")
        options = {k: settings.get(k) for k in ("prompts", "default_prompt_name", "truncate_dim")}
        encoder = SentenceTransformer(modules=loaded, device="cpu", **options).float()
        if not listed and not modules.Transformer.load_config(str(folder)).get("max_seq_length"):
            encoder.max_seq_length = min(encoder.max_seq_length or MAX_TOKENS, MAX_TOKENS)
    return encoder


def save_encoder(encoder: SentenceTransformer, folder: Path) -> None:
    networks.save_pretrained(encoder, folder, create_model_card=False)
    # The library leaves this to the saved tokenizer, and BERT's forgets it.
    if getattr(encoder[0], "do_lower_case", False):
        path = folder / "sentence_bert_config.json"
        write_json(path, networks.json_in(path) | {"do_lower_case": True})


def _load_module(
    folder: Path, entry: dict[str, Any], earlier: list[Any], defaults: dict[str, Any]
) -> torch.nn.Module:
    kind_name, path = entry["type"].rpartition(".")[2], entry["path"]
    if not entry["type"].startswith("sentence_transformers.") or kind_name not in MODULES:
        raise ValueError(f"its module {entry['type']} could run code that the folder names")
    if Path(path).anchor or ".." in Path(path).parts:
        raise ValueError(f"its module in {path} lies outside its folder")
    kind = getattr(modules, kind_name)
    config = kind.load_config(str(folder), subfolder=path)
    if not (activation := config.get("activation_function", "torch.nn.")).startswith("torch.nn."):
        raise ValueError(f"its activation {activation} is not one of torch.nn")
    networks.refuse_pickles(folder / path)
    if not issubclass(kind, modules.Transformer):
        own = {}
        if kind is modules.Pooling:
            own["embedding_dimension"] = earlier[-1].get_embedding_dimension()
            own["pooling_mode"] = defaults.get("pooling_mode", "mean")
        return kind.load(str(folder), subfolder=path, init_defaults=own)

    for key in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        if others := sorted(config.get(key, {}).keys() - HARMLESS_ARGUMENTS):
            raise ValueError(f"its {key} sets {others[0]}, which could load other files or code")
    module = kind.load(
        str(folder),
        subfolder=path,
        trust_remote_code=False,
        model_kwargs={"use_safetensors": True},
        init_defaults={"max_seq_length": defaults.get("max_seq_length")},
    )
    networks.load_weights(type(module.model), folder / path, module.model.config)
    return module
