"""All the preprocessing of a model: the reader and scaler of its inputs, and its label's coding."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from cmbrl.inputs.arrays import ArrayReader, SparseReader
from cmbrl.inputs.dataset import ImageFiles, Inputs
from cmbrl.inputs.reader import Reader, Reading, Wanted
from cmbrl.inputs.scaler import Scaler
from cmbrl.inputs.tables.reader import TableReader
from cmbrl.inputs.target import Target
from cmbrl.inputs.wide import LinearMap
from cmbrl.io.arrays import is_sparse
from cmbrl.storage.records import Json, Trust, read_record, write_record
from cmbrl.utils import limits

RECORD = "coding"
MAX_DENSE_VALUES = 2**28


def kind_of(x: Inputs) -> str:
    """Choose the kind of reader for these training inputs."""
    if isinstance(x, pd.DataFrame | ImageFiles):
        return "table" if isinstance(x, pd.DataFrame) else "images"
    is_large = x.shape[1] > limits.TESTED_LATENTS or x.shape[0] * x.shape[1] > MAX_DENSE_VALUES
    return "sparse" if is_sparse(x) and is_large else "array"


def reader_class(kind: str) -> type[Reader]:
    if kind == "images":
        from cmbrl.inputs.images.reader import ImageReader  # Only images need Pillow.

        return ImageReader
    readers: list[type[Reader]] = [ArrayReader, SparseReader, TableReader]
    return {reader.kind: reader for reader in readers}[kind]


@dataclass(frozen=True)
class Preprocessing:
    reader: Reader
    scaler: Scaler
    target: Target

    def inputs(self, x: Inputs, device: str, wanted: Wanted = None) -> tuple[Tensor, Reading]:
        """Return the scaled rows, and the reading that they came from."""
        reading = self.reader.read(x, device, wanted)
        return self.scaler(reading.values), reading

    def with_scores(self, maps: Sequence[LinearMap]) -> Self:
        """Append the columns of the reader's label scores, which are standardised already."""
        if not maps:
            return self
        count, old = sum(len(linear.names) for linear in maps), self.scaler
        unbounded = old.bounds.new_tensor([[-torch.inf], [torch.inf]]).expand(2, count)
        scaler = Scaler(
            centre=pad(old.centre, (0, count), value=0),
            factor=pad(old.factor, (0, count), value=1),
            bounds=torch.cat([old.bounds, unbounded], 1),
        )
        return replace(self, reader=self.reader.with_scores(maps), scaler=scaler)

    def save(self, folder: Path) -> None:
        """Write its record, beside which the reader keeps the files of any backbone."""
        fields = {"kind": self.reader.kind, "reader": self.reader.save(folder)}
        write_record(folder, RECORD, {**fields, "target": asdict(self.target)}, vars(self.scaler))

    @classmethod
    def load(cls, folder: Path, trust: Trust) -> Self:
        fields, tensors = read_record(folder, RECORD)
        reader = reader_class(fields["kind"]).load(folder, fields["reader"], trust)
        return cls(reader, Scaler(**tensors), Target(**fields["target"]))

    def pack(self, stem: Path) -> tuple[Json, dict[str, Tensor]]:
        self.save(stem.parent)
        return {}, {}

    @classmethod
    def unpack(cls, stem: Path, fields: Json, tensors: Mapping[str, Tensor], trust: Trust) -> Self:
        return cls.load(stem.parent, trust)
