"""Rows as the phases see them: checked, scaled and numbered."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from cmbrl.storage import read_record, write_record

_TENSORS = ("x", "y", "u", "group", "origin")


@dataclass(frozen=True)
class Rows:
    x: Tensor
    """(rows, columns), float32: the inputs, or after Phase I the latents."""
    y: Tensor
    """A class number, or a standardised float32 for regression."""
    u: Tensor
    """A position in `domains`."""
    group: Tensor
    """Rows with the same number stay in one fold."""
    origin: Tensor
    """Each row's position in the user's data."""
    classes: int | None
    """None for regression."""
    domains: list[str]
    channels: int | None = None
    """If the inputs are pixels, laid out channel after channel."""
    named: bool = False
    """Whether the inputs are a table's columns, each with a meaning of its own."""
    own_columns: bool = True
    """False once x holds a VAE's latents."""

    def __len__(self) -> int:
        return len(self.y)

    @property
    def pixel_latents(self) -> bool:
        return not self.own_columns and self.channels is not None

    @property
    def feature_latents(self) -> bool:
        return not self.own_columns and self.channels is None

    def with_x(self, x: Tensor) -> Self:
        return replace(self, x=x)

    def take(self, rows: Tensor) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in _TENSORS})

    def sample(self, limit: int, generator: torch.Generator) -> Self:
        """At most `limit` of the rows."""
        if len(self) <= limit:
            return self
        return self.take(torch.randperm(len(self), generator=generator)[:limit].to(self.x.device))

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: getattr(self, name).to(device) for name in _TENSORS})

    def save(self, folder: Path, part: str) -> None:
        fields = {name: value for name, value in vars(self).items() if name not in _TENSORS}
        write_record(folder, part, fields, {name: getattr(self, name) for name in _TENSORS})

    @classmethod
    def load(cls, folder: Path, part: str) -> Self:
        fields, tensors = read_record(folder, part)
        return cls(**fields, **{name: tensors[name] for name in _TENSORS})  # type: ignore[arg-type]
