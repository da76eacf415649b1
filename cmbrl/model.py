"""A trained model: the coding and the results of the three phases."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from cmbrl.blanket.verification import Blanket
from cmbrl.coding.coding import Coding
from cmbrl.errors import InputError
from cmbrl.files import staged_folder
from cmbrl.latent.representation import Representation
from cmbrl.params.parse import flatten, override
from cmbrl.params.schema import Params
from cmbrl.predictor.network import average_output
from cmbrl.predictor.phase import Predictor
from cmbrl.runtime import one_thread, resolve_device
from cmbrl.storage import Json, read_record, write_record


@dataclass(frozen=True)
class Model:
    params: Params
    """With the method's presets applied."""
    coding: Coding
    representation: Representation
    blanket: Blanket
    predictor: Predictor
    validation: Json | None = None

    @one_thread()
    def latents(self, x: Tensor, device: str) -> Tensor:
        """The blanket's latents for scaled inputs."""
        members, inference = self.blanket.members, self.params.inference
        return self.representation.infer(x, members, inference, resolve_device(device))

    @one_thread()
    def outputs(self, x: Tensor, device: str) -> Tensor:
        """Logits, or a standardised y, for scaled inputs."""
        return average_output(self.predictor.network.cpu(), self.latents(x, device))

    def latent_names(self) -> list[str]:
        """Of every latent: the columns' names if they serve as latents."""
        if self.representation.vae is None:
            return self.coding.reader.names
        return [f"z{i}" for i in range(self.blanket.latents)]

    def save(self, folder: Path) -> None:
        """Replaces a model in that folder, and refuses one that holds anything else."""
        if folder.is_file() or (any(folder.glob("*")) and not (folder / "coding.json").exists()):
            raise InputError(f"{folder} holds something other than a model. Choose another folder.")
        with staged_folder(folder) as new:
            fields = {"params": flatten(self.params), "validation": self.validation}
            write_record(new, "model", fields)
            for part in (self.coding, self.representation, self.blanket, self.predictor):
                part.save(new)

    @classmethod
    def load(cls, folder: Path) -> Self:
        if (folder / "model" / "model.json").is_file():
            folder = folder / "model"
        fields, _ = read_record(folder, "model")
        try:
            return cls(
                override(Params(), fields["params"]),
                Coding.load(folder),
                Representation.load(folder),
                Blanket.load(folder),
                Predictor.load(folder),
                fields["validation"],
            )
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"The model in {folder} is damaged ({error!r}).") from None
