"""Rows as the three phases see them: checked, scaled and numbered."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

ColumnKind = Literal["table", "array", "pixel latents", "feature latents"]


@dataclass(frozen=True)
class Hints:
    """What the phases may know about some rows, whatever kind of input they came from."""

    channels: int | None = None
    """If the columns are pixels, the number of their equal planes."""
    width: int | None = None
    """The number of pixels in a line of those planes, if it is known."""
    kind: ColumnKind = "array"
    """The user knows a table's columns by name, and an array's by position. A VAE gives latents."""
    identified: bool = False
    """Whether a VAE's latents were unmixed, so that each tends to hold one factor."""
    noise: list[list[float]] | None = None
    """For each such latent, its slopes on the VAE's own, in which similar images lie close."""
    keep: list[int] = field(default_factory=list)
    """The columns that the user wants in the model, whatever the tests say."""
    sources: list[int] | None = None
    """For each column, the user's column that it came from. None if each is its own."""
    scores: list[int] = field(default_factory=list)
    """The columns that are label scores, which Phase III appends."""
    label_range: list[float] | None = None
    """What y is clipped to for learning, if it has far outliers."""
    time_ordered: bool = False
    """Whether the domains are periods, of which a larger u is a later one."""

    @classmethod
    def for_table(cls) -> Self:
        return cls(kind="table")

    def after_vae(self, identified: bool = False) -> "Hints":
        """Give the hints for a VAE's latents of these columns."""
        kind: ColumnKind = "feature latents" if self.channels is None else "pixel latents"
        return Hints(kind=kind, identified=identified, time_ordered=self.time_ordered)

    @property
    def removable(self) -> bool:
        """Whether a column means something alone, so that a shortcut can be left out with it."""
        return self.kind in ("table", "array")

    @property
    def many_weak_features(self) -> bool:
        """Whether there are so many weak columns that some will join the blanket by chance."""
        return self.kind == "feature latents"

    @property
    def jitter(self) -> float:
        """The default of predictor.jitter."""
        return 0.4 if self.kind == "pixel latents" else 0.0

    @property
    def mixup(self) -> float:
        """The default of predictor.blend."""
        return 0.1 if self.kind == "feature latents" else 0.0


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
    weight: Tensor | None = None
    """Each row's weight: positive, and about 1 on average. None weights them equally."""

    def __len__(self) -> int:
        return len(self.y)

    def weighted(self, values: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Multiply a value for each of those rows by the row's weight."""
        return values if self.weight is None else values * self.weight[rows]

    def with_x(self, x: Tensor) -> Self:
        return replace(self, x=x)

    def with_columns(self, columns: list[int]) -> Self:
        """Keep only those columns of x."""
        if len(columns) == self.x.shape[1]:
            return self
        keep = [i for i, column in enumerate(columns) if column in self.hints.keep]
        sources = self.hints.sources and [self.hints.sources[column] for column in columns]
        scores = [i for i, column in enumerate(columns) if column in self.hints.scores]
        noise = self.hints.noise and [self.hints.noise[column] for column in columns]
        hints = replace(self.hints, keep=keep, sources=sources, scores=scores, noise=noise)
        return replace(self, x=self.x[:, columns], hints=hints)

    def jitter(self, deviation: float) -> Callable[[Tensor, torch.Generator], Tensor]:
        """Make a function that adds Gaussian noise to some of x, alike along the VAE's own axes."""
        slopes = self.hints.noise and deviation * self.x.new_tensor(self.hints.noise).T

        def add_noise(z: Tensor, generator: torch.Generator) -> Tensor:
            if not isinstance(slopes, Tensor):
                noise = torch.randn(z.shape, generator=generator, device=z.device)
                return z.add(noise, alpha=deviation)
            shape = *z.shape[:-1], len(slopes)
            return z + torch.randn(shape, generator=generator, device=z.device) @ slopes

        return add_noise if deviation else lambda z, generator: z

    def by_source(self) -> list[list[int]]:
        """Group the columns that came from one of the user's, such as a category's indicators."""
        found: dict[int, list[int]] = {}
        for column, source in enumerate(self.hints.sources or range(self.x.shape[1])):
            found.setdefault(source, []).append(column)
        return list(found.values())

    def _by_row(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _with(self, tensors: dict[str, Any]) -> Self:
        return replace(self, **tensors)

    def joined(self, other: Self) -> Self:
        """Append rows of the same data set."""
        pairs = ((name, [values, getattr(other, name)]) for name, values in self._by_row().items())
        return self._with({name: torch.cat(pair) for name, pair in pairs})

    def take(self, rows: Tensor) -> Self:
        return self._with({name: values[rows] for name, values in self._by_row().items()})

    def clipped(self) -> Self:
        """Clip the labels as those of the training rows were."""
        limits = self.hints.label_range
        return self if limits is None else replace(self, y=self.y.clamp(*limits))

    def sample(self, limit: int, generator: torch.Generator) -> Self:
        """Draw at most `limit` of the rows."""
        if len(self) <= limit:
            return self
        return self.take(torch.randperm(len(self), generator=generator)[:limit].to(self.x.device))

    def to(self, device: torch.device) -> Self:
        return self._with({name: values.to(device) for name, values in self._by_row().items()})


def positions(origin: Tensor, wanted: Tensor) -> Tensor:
    """Say where in `origin` each of the `wanted` origins stands."""
    order = origin.argsort()
    return order[torch.searchsorted(origin[order], wanted.to(origin.device))]
