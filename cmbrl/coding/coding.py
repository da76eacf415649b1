"""All that stands between a user's data and the three phases."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from cmbrl.coding.arrays import ArrayReader
from cmbrl.coding.images import ImageReader
from cmbrl.coding.reader import Reader
from cmbrl.coding.scaler import Scaler
from cmbrl.coding.tables import TableReader
from cmbrl.coding.target import Target
from cmbrl.data.dataset import Inputs
from cmbrl.storage import read_record, write_record

READERS: dict[str, Any] = {kind.kind: kind for kind in (ArrayReader, TableReader, ImageReader)}


@dataclass(frozen=True)
class Coding:
    reader: Reader
    scaler: Scaler
    target: Target

    def inputs(self, x: Inputs, device: str) -> tuple[Tensor, dict[int, str]]:
        """The scaled rows, and why each unreadable one is so."""
        values, problems = self.reader.read(x, device)
        return self.scaler(values), problems

    def save(self, folder: Path) -> None:
        fields = {"kind": self.reader.kind, "reader": self.reader.save(folder)}
        write_record(folder, "coding", {**fields, "target": asdict(self.target)}, vars(self.scaler))

    @classmethod
    def load(cls, folder: Path) -> Self:
        fields, tensors = read_record(folder, "coding")
        reader = READERS[fields["kind"]].load(folder, fields["reader"])
        return cls(reader, Scaler(**tensors), Target(**fields["target"]))
