"""Rows as the phases see them: checked, scaled and numbered."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from cmbrl.storage import read_record, write_record

_TENSORS = ("x", "y", "u", "group")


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
    classes: int | None
    """None for regression."""
    domains: list[str]
    pixels: bool = False

    def __len__(self) -> int:
        return len(self.y)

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

    def save(self, folder: Path) -> None:
        fields = {"classes": self.classes, "domains": self.domains, "pixels": self.pixels}
        write_record(folder, "rows", fields, {name: getattr(self, name) for name in _TENSORS})

    @classmethod
    def load(cls, folder: Path) -> Self:
        fields, tensors = read_record(folder, "rows")
        return cls(**fields, **{name: tensors[name] for name in _TENSORS})  # type: ignore[arg-type]
