"""Something that the user names, and that the model must not lean on."""

from dataclasses import dataclass

import torch
from torch import Tensor

BINS = 10


@dataclass(frozen=True)
class Probe:
    """How well a nuisance was learnt from the rows in which it is known."""

    known: int
    measure: str
    """In words: an AUROC, or for a number a correlation."""
    quality: float
    """Cross-validated, among rows with the same label."""
    with_half: float
    """The same from half as many rows."""
    is_useful: bool
    """Whether it beats chance. If not, nothing is done about the other rows."""
    of_phrases: float | None = None
    """The quality of a concept's phrases, if these rows label one."""


@dataclass(frozen=True)
class Nuisance:
    """Its tensors have a row for each of the data's, by `Rows.origin`."""

    name: str
    levels: list[str] | None
    """None for a number."""
    values: Tensor
    """The number, or a position in `levels`. NaN where it is unknown."""
    scores: Tensor | None = None
    """(rows, columns): its estimate from the inputs, if some labelled rows lack it."""
    probe: Probe | None = None
    encoding: Tensor | None = None
    """(rows, columns): the mean label of each row's value, if it stands for a category."""
    codes: Tensor | None = None
    """For a category, a number for each value, even where `levels` joins them. -1 is unknown."""

    @property
    def ends(self) -> list[str]:
        """Name a number's low and high values. Those of two phrases are the phrases."""
        phrases = self.name.removeprefix("concept:").split("|")
        return (
            phrases if self.name.startswith("concept:") and len(phrases) == 2 else ["low", "high"]
        )

    @property
    def has_indicators(self) -> bool:
        return self.levels is not None and self.encoding is None

    def columns(self, origin: Tensor) -> Tensor:
        """Give the number, the encoding, or an indicator of each level but the first.

        Unknown rows are NaN.
        """
        if self.encoding is not None:
            return self.encoding[origin.cpu()]
        values = self.values[origin.cpu(), None]
        if self.levels is None:
            return values
        return torch.where(values.isnan(), values, values == torch.arange(1, len(self.levels)))

    def distinct(self, origin: Tensor) -> Tensor:
        """Number those rows by their value, or by the bin of a number. -1 is unknown."""
        origin = origin.cpu()
        return coarse_bins(self.values[origin]) if self.codes is None else self.codes[origin]

    def grouped(self, training: Tensor) -> tuple[Tensor, list[str]]:
        """Number every row's level, or -1. A number is split at the median of those rows."""
        if self.levels is not None:
            return self.values.nan_to_num(-1).long(), self.levels
        high = self.values > self.values[training.cpu()].nanmedian()
        return torch.where(self.values.isnan(), -1, high.long()), self.ends


def coarse_bins(values: Tensor) -> Tensor:
    """Cut numbers at their deciles, and join those within a quarter of their range. NaN gets -1.

    So a number with two tight modes has two bins. Its small differences within a mode may be
    traces of the honest signal, which a prediction rightly follows.
    """
    quantiles = values.nanquantile(torch.arange(1, 2 * BINS).to(values) / (2 * BINS))
    middles, borders = quantiles[::2], quantiles[1::2]
    start, cuts = middles[0], list[int]()
    for decile, middle in enumerate(middles[1:]):
        if middle - start > (middles[-1] - middles[0]) / 4:
            start, cuts = middle, [*cuts, decile]
    return torch.where(values.isnan(), -1, torch.bucketize(values.contiguous(), borders[cuts]))
