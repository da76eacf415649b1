"""All the preprocessing of a model: the reader and scaler of its inputs, and its label's coding."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from cmbrl.inputs.dataset import Inputs
from cmbrl.inputs.kinds import reader_class
from cmbrl.inputs.reader import Reader, Reading, Wanted
from cmbrl.inputs.scaler import Scaler
from cmbrl.inputs.target import Target
from cmbrl.storage.records import Trust, read_record, write_record

RECORD = "coding"


@dataclass(frozen=True)
class Preprocessing:
    reader: Reader
    scaler: Scaler
    target: Target

    def inputs(self, x: Inputs, device: str, wanted: Wanted = None) -> tuple[Tensor, Reading]:
        """Return the scaled rows, and the reading that they came from."""
        reading = self.reader.read(x, device, wanted)
        return self.scaler(reading.values), reading

    def save(self, folder: Path) -> None:
        fields = {"kind": self.reader.kind, "reader": self.reader.save(folder)}
        write_record(folder, RECORD, {**fields, "target": asdict(self.target)}, vars(self.scaler))

    @classmethod
    def load(cls, folder: Path, trust: Trust) -> Self:
        fields, tensors = read_record(folder, RECORD)
        reader = reader_class(fields["kind"]).load(folder, fields["reader"], trust)
        return cls(reader, Scaler(**tensors), Target(**fields["target"]))
