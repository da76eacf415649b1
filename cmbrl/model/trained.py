"""A trained model: its preprocessing, and the results of the three phases."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from cmbrl.adaptation.adaptation import Adaptation
from cmbrl.adaptation.rehearsal import Rehearsal
from cmbrl.adaptation.shortcut import ShortcutModel
from cmbrl.adaptation.storage import load_deployment, save_deployment
from cmbrl.audit.expectations import Expectations
from cmbrl.blanket.verification import Blanket
from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.preprocessing import Preprocessing
from cmbrl.inputs.reader import Field
from cmbrl.latent.representation import Representation
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import flatten, override
from cmbrl.params.schema import Params
from cmbrl.predictor.predictor import Predictor
from cmbrl.shortcuts.findings import Finding
from cmbrl.storage.ownership import MODEL, Output
from cmbrl.storage.records import (
    Json,
    Trust,
    checksums,
    read_record,
    verify_checksums,
    write_record,
)
from cmbrl.storage.upgrades.outputs import mixes_versions
from cmbrl.utils.runtime import one_thread, resolve_device

_DEPLOYMENT = ("expectations", "rehearsal", "adaptation")


@dataclass(frozen=True)
class Model:
    params: Params
    """With the method's presets applied."""
    preprocessing: Preprocessing
    representation: Representation
    blanket: Blanket
    predictor: Predictor
    validation: Json | None = None
    expectations: Expectations | None = None
    rehearsal: Rehearsal | None = None
    """A model of format version 1 has neither."""
    adaptation: Adaptation | None = None

    @property
    def used(self) -> list[int]:
        """The latents that decide a prediction: the blanket's, less any removed as a shortcut."""
        left_out = self.predictor.left_out
        return [latent for i, latent in enumerate(self.blanket.selected) if i not in left_out]

    @property
    def shortcut(self) -> ShortcutModel | None:
        return self.rehearsal.shortcut if self.rehearsal else None

    @property
    def wanted(self) -> list[int] | None:
        """The columns of the reader's values that the model reads. None stands for all."""
        changed, identity = self.adaptation, self.representation.vae is None
        if changed is None or not (identity or changed.ignored):
            return self.used if identity else None
        columns = set(self.used if identity else range(len(self.preprocessing.reader.names)))
        if identity and changed.tilt and self.shortcut:
            columns.update(self.shortcut.latents)
        return sorted(columns - changed.ignored)

    def needed_fields(self) -> list[Field]:
        """List the user's columns that the model reads."""
        wanted, fields = self.wanted, self.preprocessing.reader.fields
        if wanted is None:
            return fields
        columns = set(wanted)
        return [field for field in fields if columns.intersection(field.columns)]

    @one_thread()
    def latents(self, x: Tensor, device: str) -> Tensor:
        """Compute the blanket's latents for scaled inputs."""
        selected, inference = self.blanket.selected, self.params.inference
        return self.representation.infer(x, selected, inference, resolve_device(device))

    @one_thread()
    def outputs(self, x: Tensor, device: str) -> Tensor:
        """Compute logits, or a standardised y, for scaled inputs."""
        x = x if self.adaptation is None else self.adaptation.repaired(x)
        return self.outputs_of_latents(self.all_latents(x, device))

    def outputs_of_latents(self, z: Tensor) -> Tensor:
        own, shortcut = z[:, self.blanket.selected], self.shortcut
        if self.adaptation is None:
            return self.predictor.outputs(own)
        parts = self.predictor.outputs(own), self.predictor.inputs(own), z
        return self.adaptation.outputs(*parts, shortcut)

    def all_latents(self, x: Tensor, device: str) -> Tensor:
        """Compute a column for every latent. Those of a VAE that are outside the blanket stay 0."""
        if self.representation.vae is None:
            return x
        z = x.new_zeros(len(x), self.blanket.latents)
        z[:, self.blanket.selected] = self.latents(x, device)
        return z

    def decode(self, output: Tensor) -> Array:
        """Give the number, or the most likely class unless adaptation set a threshold."""
        target = self.preprocessing.target
        if self.adaptation is None or self.adaptation.threshold is None:
            return target.decode(output)
        positive = output.double().softmax(1)[:, 1] >= self.adaptation.threshold
        return target.label_array()[positive.long().numpy()]

    def latent_names(self) -> list[str]:
        """Name every latent. Columns that serve as latents keep their names."""
        if self.representation.vae is None:
            return self.preprocessing.reader.names
        return [f"z{i}" for i in range(self.blanket.latents)]

    def name_of(self, finding: Finding) -> str:
        """Name a shortcut by the user's own columns."""
        reader, names = self.preprocessing.reader, self.latent_names()
        if self.representation.vae is not None:
            return "a direction in the latents"
        if (sources := reader.sources) and (given := reader.given_names):
            others = {source for i, source in enumerate(sources) if i not in set(finding.latents)}
            names = [n if s in others else given[s] for n, s in zip(names, sources, strict=True)]
        distinct = list(dict.fromkeys(names[latent] for latent in finding.latents))
        return (
            f"a direction across {listing(distinct)}"
            if finding.kind == "direction"
            else distinct[0]
        )

    def interface(self) -> Json:
        """Describe the inputs, and the columns of the predictions, for a serving signature."""
        reader, labels = self.preprocessing.reader, self.preprocessing.target.labels
        kinds = {"str": "string", "int": "long", "bool": "boolean", "float": "double"}
        outputs = [("prediction", kinds[type(labels[0]).__name__] if labels else "double")]
        outputs += [(f"probability_{label}", "double") for label in labels or []]
        return reader.interface(self.wanted, outputs)

    def save(self, folder: Path) -> None:
        """Write into an empty folder, or replace the model in one and leave its other files."""
        with Output(folder, MODEL).writing() as new:
            for part in (self.preprocessing, self.representation, self.blanket, self.predictor):
                part.save(new)
            save_deployment(new, **{name: getattr(self, name) for name in _DEPLOYMENT})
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
        if mixes_versions(folder):
            raise InputError(f"{folder} holds files of two models. Copy the whole folder again.")
        try:
            model = cls(
                apply_method(override(Params(), fields["params"])),
                Preprocessing.load(folder, trust),
                Representation.load(folder),
                Blanket.load(folder),
                Predictor.load(folder, trust),
                fields["validation"],
                **(load_deployment(folder) if "checksums" in fields else {}),
            )
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"The model in {folder} is damaged ({error!r}).") from None
        sizes = (len(model.representation.active), len(model.predictor.axes))
        if sizes != (model.blanket.latents, len(model.blanket.selected)):
            raise InputError(f"{folder} holds files of two models. Copy the whole folder again.")
        return model
