"""A pretrained sentence encoder, which gives each text a vector. The vectors are cached."""

import copy
import hashlib
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from cmbrl.errors import InputError
from cmbrl.inputs import networks
from cmbrl.inputs.cache import open_cache
from cmbrl.storage.records import Trust, read_record, write_record
from cmbrl.utils.plugins import import_path_of, is_import_path, one_line
from cmbrl.utils.progress import progress

BATCH_TEXTS = {"cpu": 16, "cuda": 128}
CHARACTERS_PER_TOKEN = 20
"""More than any language needs. What lies beyond the last token is not even tokenised."""


@dataclass(frozen=True)
class EncoderSpec:
    name: str
    library: Literal["sentence-transformers", "module"] = "sentence-transformers"
    """What builds the network. A `module` is the user's own, and takes the texts."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """Settings that the encoder's own files lack."""


class SentenceEncoder:
    def __init__(
        self, spec: EncoderSpec, network: nn.Module, fingerprint: str | None = None
    ) -> None:
        """Without a fingerprint nothing is cached: a user's code may change under its weights."""
        self.spec, self.fingerprint = spec, fingerprint
        self.network: Any = network.eval().requires_grad_(False)

    @classmethod
    def named(cls, name: str) -> Self:
        """Load a model of the hub, a folder, or a user's `package.module:Name`."""
        if is_import_path(name):
            return cls.of_module(networks.build_module(name))
        folder = networks.model_folder(name)
        is_local = folder == Path(name).expanduser()
        return cls.in_folder(folder, EncoderSpec(folder.name if is_local else name))

    @classmethod
    def of_module(cls, module: Any) -> Self:
        """Take a SentenceTransformer, a transformers model, or a module that reads strings."""
        name = import_path_of(module)
        if not hasattr(module, "save_pretrained"):
            return cls(EncoderSpec(name, "module"), copy.deepcopy(module))
        from transformers import AutoTokenizer, PreTrainedModel

        from cmbrl.inputs.text.pretrained import save_encoder

        with tempfile.TemporaryDirectory() as scratch:
            if not isinstance(module, PreTrainedModel):
                save_encoder(module, Path(scratch))
            elif not module.name_or_path:
                raise InputError("The text backbone has no tokenizer. Give its folder instead.")
            else:
                with networks.loading(name):
                    origin = networks.model_folder(module.name_or_path)
                    tokenizer = AutoTokenizer.from_pretrained(origin, trust_remote_code=False)
                for part in (module, tokenizer):
                    networks.save_pretrained(part, Path(scratch))
            return cls.in_folder(Path(scratch), EncoderSpec(name))

    @classmethod
    def in_folder(cls, folder: Path, spec: EncoderSpec) -> Self:
        from cmbrl.inputs.text.pretrained import load_encoder

        network = load_encoder(folder, spec.name, spec.defaults)
        return cls(spec, network, networks.folder_fingerprint(folder, spec.defaults))

    @property
    def user_module(self) -> nn.Module | None:
        return self.network if self.spec.library == "module" else None

    @torch.no_grad()
    def embed(self, texts: Sequence[str], device: torch.device) -> Tensor:
        """Compute a vector of length 1 for each text, or take it from the cache."""
        keys = {text: hashlib.sha256(text.encode()).digest() for text in texts}
        with open_cache(self.fingerprint) as cache:
            found = {text: vector for text in keys if (vector := cache.get(keys[text])) is not None}
            # Texts of like length waste little on padding.
            missing = sorted(keys.keys() - found, key=lambda text: (len(text), text))
            size = BATCH_TEXTS[device.type]
            self.network.to(device)
            for start in progress(range(0, len(missing), size), "Reading texts", "batch"):
                batch = missing[start : start + size]
                found.update(zip(batch, normalize(self._vectors(batch)).cpu(), strict=True))
                cache.put({keys[text]: found[text] for text in batch})
        return torch.stack([found[text] for text in texts])

    def _vectors(self, texts: list[str]) -> Tensor:
        try:
            if self.spec.library == "module":
                return torch.as_tensor(self.network(texts)).float().view(len(texts), -1)
            end = CHARACTERS_PER_TOKEN * self.network.max_seq_length
            starts = [text[:end] if len(text) > end else text for text in texts]
            return self.network.encode(
                starts, batch_size=len(texts), show_progress_bar=False, convert_to_tensor=True
            )
        except Exception as error:
            raise InputError(
                f"The backbone {self.spec.name} cannot read text: {one_line(error)}."
            ) from None

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tensors = None
        if self.spec.library == "module":
            tensors = networks.save_module(self.network, folder / "encoder.skops")
        else:
            from cmbrl.inputs.text.pretrained import save_encoder

            save_encoder(self.network, folder / "encoder")
        write_record(folder, "encoder", asdict(self.spec), tensors)

    @classmethod
    def load(cls, folder: Path, trust: Trust) -> Self:
        fields, tensors = read_record(folder, "encoder")
        spec = EncoderSpec(**fields)
        if spec.library == "module":
            return cls(spec, networks.load_module(folder / "encoder.skops", tensors, trust))
        return cls.in_folder(folder / "encoder", spec)
