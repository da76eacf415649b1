"""Rows as the three phases see them: checked, scaled and numbered."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from cmbrl.storage.records import read_record, write_record

PIXEL_JITTER, FEATURE_BLEND = 0.25, 0.1
_TENSORS = ("x", "y", "u", "group", "origin")


@dataclass(frozen=True)
class Hints:
    """How the columns of `Rows.x` should be treated, as advised by whatever made them.

    The phases follow these hints, and never ask what kind of input the rows came from.
    """

    channels: int | None = None
    """The columns are this many equal planes, which can share the VAE's weights."""
    direct_limit: int = 128
    """Up to this many columns serve as the latents themselves, without a VAE."""
    keep: list[int] = field(default_factory=list)
    """The columns that the user wants in the model, whatever the tests say."""
    sources: list[int] | None = None
    """For each column, the user's column that it came from. None if each is its own."""
    removable: bool = True
    """Whether a column means something alone, so that a shortcut can be left out with it."""
    jitter: float = 0.0
    """The default of predictor.jitter."""
    blend: float = 0.0
    """The default of predictor.blend."""
    many_faint: bool = False
    """Whether there are so many faint columns that some will join the blanket by luck."""

    @classmethod
    def for_table(cls) -> Self:
        return cls(direct_limit=512)

    def after_vae(self) -> "Hints":
        """Give the hints for a VAE's latents of these columns."""
        if self.channels is None:
            return Hints(removable=False, blend=FEATURE_BLEND, many_faint=True)
        return Hints(removable=False, jitter=PIXEL_JITTER)


@dataclass(frozen=True)
class Rows:
    x: Tensor
    """(rows, columns), float32: the inputs, or after Phase I the latents."""
    y: Tensor
    """A class number, or a standardised float32 for regression."""
    u: Tensor
    """A position in `domains`."""
    group: Tensor
    """Rows with the same number, such as one patient's, are not independent."""
    origin: Tensor
    """Each row's position in the user's data."""
    classes: int | None
    """None for regression."""
    domains: list[str]
    hints: Hints = field(default_factory=Hints)

    def __len__(self) -> int:
        return len(self.y)

    def with_x(self, x: Tensor) -> Self:
        return replace(self, x=x)

    def with_columns(self, columns: list[int]) -> Self:
        """Keep only those columns of x."""
        if len(columns) == self.x.shape[1]:
            return self
        keep = [i for i, column in enumerate(columns) if column in self.hints.keep]
        sources = self.hints.sources and [self.hints.sources[column] for column in columns]
        hints = replace(self.hints, keep=keep, sources=sources)
        return replace(self, x=self.x[:, columns], hints=hints)

    def take(self, rows: Tensor) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in _TENSORS})

    def sample(self, limit: int, generator: torch.Generator) -> Self:
        """Draw at most `limit` of the rows."""
        if len(self) <= limit:
            return self
        return self.take(torch.randperm(len(self), generator=generator)[:limit].to(self.x.device))

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: getattr(self, name).to(device) for name in _TENSORS})

    def save(self, folder: Path, part: str) -> None:
        fields = {"classes": self.classes, "domains": self.domains, "hints": asdict(self.hints)}
        write_record(folder, part, fields, {name: getattr(self, name) for name in _TENSORS})

    @classmethod
    def load(cls, folder: Path, part: str) -> Self:
        fields, tensors = read_record(folder, part)
        if "hints" in fields:
            hints = Hints(**fields["hints"])
        else:  # Format version 1.
            hints = Hints.for_table() if fields["named"] else Hints(fields["channels"])
            hints = hints if fields["own_columns"] else hints.after_vae()
        x, y, u, group, origin = (tensors[name] for name in _TENSORS)
        return cls(x, y, u, group, origin, fields["classes"], fields["domains"], hints)
