"""A trained model: its preprocessing, and the results of the three phases."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from cmbrl.blanket.verification import Blanket
from cmbrl.errors import InputError
from cmbrl.files import staged_folder
from cmbrl.inputs.preprocessing import Preprocessing
from cmbrl.latent.representation import Representation
from cmbrl.ownership import MODEL_RECORDS, check_output_folder, format_of, model_files
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import flatten, override
from cmbrl.params.schema import Params
from cmbrl.runtime import one_thread, resolve_device
from cmbrl.shortcuts.predictor import Predictor
from cmbrl.storage import Json, Trust, checksums, read_record, verify_checksums, write_record


@dataclass(frozen=True)
class Model:
    params: Params
    """With the method's presets applied."""
    preprocessing: Preprocessing
    representation: Representation
    blanket: Blanket
    predictor: Predictor
    validation: Json | None = None

    @property
    def coding(self) -> Preprocessing:
        """The name that models logged to MLflow by release 0.1.0 use."""
        return self.preprocessing

    @property
    def used(self) -> list[int]:
        """The latents that decide a prediction: the blanket's, less any removed as a shortcut."""
        left_out = self.predictor.left_out
        return [latent for i, latent in enumerate(self.blanket.selected) if i not in left_out]

    @property
    def wanted(self) -> list[int] | None:
        """The columns of the reader's values that the model reads. None stands for all."""
        return self.used if self.representation.vae is None else None

    @one_thread()
    def latents(self, x: Tensor, device: str) -> Tensor:
        """Compute the blanket's latents for scaled inputs."""
        selected, inference = self.blanket.selected, self.params.inference
        return self.representation.infer(x, selected, inference, resolve_device(device))

    @one_thread()
    def outputs(self, x: Tensor, device: str) -> Tensor:
        """Compute logits, or a standardised y, for scaled inputs."""
        return self.predictor.outputs(self.latents(x, device))

    def latent_names(self) -> list[str]:
        """Name every latent. Columns that serve as latents keep their names."""
        if self.representation.vae is None:
            return self.preprocessing.reader.names
        return [f"z{i}" for i in range(self.blanket.latents)]

    def interface(self) -> Json:
        """Describe the inputs, and the columns of the predictions, for a serving signature."""
        reader, labels = self.preprocessing.reader, self.preprocessing.target.labels
        kinds = {"str": "string", "int": "long", "bool": "boolean", "float": "double"}
        outputs = [("prediction", kinds[type(labels[0]).__name__] if labels else "double")]
        outputs += [(f"probability_{label}", "double") for label in labels or []]
        return reader.interface(self.wanted, outputs)

    def save(self, folder: Path) -> None:
        """Write into an empty folder, or replace the model in one and leave its other files."""
        old = model_files(folder)
        check_output_folder(folder, bool(old), "model")
        with staged_folder(folder, replaces=old) as new:
            for part in (self.preprocessing, self.representation, self.blanket, self.predictor):
                part.save(new)
            fields = {"params": flatten(self.params), "validation": self.validation}
            fields["interface"] = self.interface()
            write_record(new, "model", {**fields, "checksums": checksums(new)})

    @classmethod
    def load(cls, folder: Path, trust: Trust = ()) -> Self:
        """Read a model's folder, or a run's. Format version 1 has no checksums to verify."""
        if (folder / "model" / "model.json").is_file():
            folder = folder / "model"
        fields, _ = read_record(folder, "model")
        verify_checksums(folder, fields.get("checksums", {}))
        if len({format_of(folder / f"{name}.json") for name in MODEL_RECORDS} - {None}) > 1:
            raise InputError(f"{folder} holds files of two models. Copy the whole folder again.")
        try:
            model = cls(
                apply_method(override(Params(), fields["params"])),
                Preprocessing.load(folder, trust),
                Representation.load(folder),
                Blanket.load(folder),
                Predictor.load(folder, trust),
                fields["validation"],
            )
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"The model in {folder} is damaged ({error!r}).") from None
        sizes = (len(model.representation.active), len(model.predictor.axes))
        if sizes != (model.blanket.latents, len(model.blanket.selected)):
            raise InputError(f"{folder} holds files of two models. Copy the whole folder again.")
        return model
