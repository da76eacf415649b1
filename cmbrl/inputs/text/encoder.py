"""A pretrained sentence encoder, which gives each text a vector. The vectors are cached."""

import copy
import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from cmbrl.errors import InputError
from cmbrl.inputs import networks
from cmbrl.inputs.cache import open_cache
from cmbrl.storage.records import Json, Trust, read_record, write_record
from cmbrl.utils.plugins import import_path_of, is_import_path, one_line
from cmbrl.utils.progress import progress

BATCH_TEXTS = {"cpu": 16, "cuda": 128}
MAX_TOKENS = 512
CHARACTERS_PER_TOKEN = 20
"""More than any language needs. What lies beyond the last token is not even tokenised."""
POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}


@dataclass(frozen=True)
class EncoderSpec:
    name: str
    pooling: str | None
    """How the tokens' vectors become one. None for a user's module, which takes the texts."""
    tokens: int = MAX_TOKENS
    """A longer text is cut."""


class SentenceEncoder:
    def __init__(self, spec: EncoderSpec, network: nn.Module, tokenizer: Any = None) -> None:
        self.spec, self.tokenizer = spec, tokenizer
        self.network = network.eval().requires_grad_(False)

    @classmethod
    def named(cls, name: str) -> "SentenceEncoder":
        """Load a model of the hub, a folder, or a user's `package.module:Name`."""
        if is_import_path(name):
            return cls.of_module(networks.build_module(name))
        return cls.in_folder(networks.model_folder(name), name)

    @classmethod
    def of_module(cls, module: Any) -> "SentenceEncoder":
        """Take a SentenceTransformer, a transformers model, or a module that reads strings."""
        if not hasattr(module, "save_pretrained"):
            return cls(EncoderSpec(import_path_of(module), None), copy.deepcopy(module))
        with tempfile.TemporaryDirectory() as scratch, networks.quiet_transformers():
            module.save_pretrained(scratch)
            if not Path(scratch, "tokenizer_config.json").exists():
                if not module.name_or_path:
                    raise InputError("The text backbone has no tokenizer. Give its folder instead.")
                _tokenizer(networks.model_folder(module.name_or_path)).save_pretrained(scratch)
            return cls.in_folder(Path(scratch), import_path_of(module))

    @classmethod
    def in_folder(cls, folder: Path, name: str) -> Self:
        """Read the pooling and the length from the files of sentence-transformers, if any."""
        network, tokenizer = networks.load_transformer(folder, name)[0], _tokenizer(folder)
        config = _json_in(folder / "1_Pooling" / "config.json")
        modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True]
        mode = config.get("pooling_mode") or next(
            (m for m in modes if m != "include_prompt"), "mean"
        )
        if str(mode) not in POOLINGS:
            raise InputError(f"{name} pools its tokens by {mode!r}. Choose one with mean or cls.")
        tokens = _json_in(folder / "sentence_bert_config.json").get("max_seq_length") or MAX_TOKENS
        positions = getattr(network.config, "max_position_embeddings", MAX_TOKENS)
        tokens = min(tokens, tokenizer.model_max_length, positions)
        return cls(EncoderSpec(name, POOLINGS[mode], tokens), network, tokenizer)

    @cached_property
    def fingerprint(self) -> str | None:
        """Hash the weights and the tokenizer, for the cache.

        None for a user's module, whose code may change under the same weights.
        """
        if self.tokenizer is None:
            return None
        settings = {**asdict(self.spec), "name": None, "words": self.tokenizer.get_vocab()}
        return networks.fingerprint(
            self.network, settings | {"sample": self.tokenizer.encode("É a")}
        )

    @torch.no_grad()
    def embed(self, texts: Sequence[str], device: torch.device) -> Tensor:
        """Compute a vector of length 1 for each text, or take it from the cache."""
        keys = {text: hashlib.sha256(text.encode()).digest() for text in texts}
        with open_cache(self.fingerprint) as cache:
            found = {text: vector for text in keys if (vector := cache.get(keys[text])) is not None}
            # Texts of like length waste little on padding.
            missing, size = (
                sorted(keys.keys() - found, key=lambda t: (len(t), t)),
                BATCH_TEXTS[device.type],
            )
            self.network.to(device)
            for start in progress(range(0, len(missing), size), "Reading texts", "batch"):
                batch = missing[start : start + size]
                found.update(zip(batch, normalize(self._vectors(batch, device)).cpu(), strict=True))
                cache.put({keys[text]: found[text] for text in batch})
        return torch.stack([found[text] for text in texts])

    def _vectors(self, texts: list[str], device: torch.device) -> Tensor:
        try:
            if self.tokenizer is None:
                return torch.as_tensor(self.network(texts)).float().view(len(texts), -1)
            starts = [text[: CHARACTERS_PER_TOKEN * self.spec.tokens] for text in texts]
            inputs = self.tokenizer(
                starts,
                padding=True,
                truncation=True,
                max_length=self.spec.tokens,
                return_tensors="pt",
            ).to(device)
            tokens: Tensor = self.network(**inputs).last_hidden_state
        except Exception as error:
            raise InputError(
                f"The backbone {self.spec.name} cannot read text: {one_line(error)}."
            ) from None
        if self.spec.pooling == "cls":
            return tokens[:, 0]
        return (tokens * inputs["attention_mask"][..., None]).sum(1)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tensors = None
        if self.tokenizer is None:
            tensors = networks.save_module(self.network, folder / "encoder.skops")
        else:
            networks.save_transformer(self.network, folder / "encoder")
            networks.save_transformer(self.tokenizer, folder / "encoder")
        write_record(folder, "encoder", asdict(self.spec), tensors)

    @classmethod
    def load(cls, folder: Path, trust: Trust) -> Self:
        fields, tensors = read_record(folder, "encoder")
        spec = EncoderSpec(**fields)
        if spec.pooling is None:
            return cls(spec, networks.load_module(folder / "encoder.skops", tensors, trust))
        network = networks.load_transformer(folder / "encoder", spec.name)[0]
        return cls(spec, network, _tokenizer(folder / "encoder"))


def _json_in(path: Path) -> Json:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        with networks.quiet_transformers():
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"{folder} has no usable tokenizer: {one_line(error)}.") from None
