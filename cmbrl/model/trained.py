"""A trained model: its preprocessing, and the results of the three phases."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cmbrl.adaptation.relearning import Relearning, ShortcutModel
from cmbrl.adaptation.step import PredictedRows
from cmbrl.adaptation.storage import STORED_CLASSES as DEPLOYMENT_CLASSES
from cmbrl.adaptation.storage import Adaptation
from cmbrl.adaptation.threshold import GOALS, Goal
from cmbrl.adaptation.validation import AdaptationValidation
from cmbrl.audit.expectations import Expectations
from cmbrl.blanket.phase import BLANKET, Blanket
from cmbrl.concepts.reliance import ConceptShare
from cmbrl.errors import InputError, listing
from cmbrl.inputs.dataset import Array
from cmbrl.inputs.preprocessing import Preprocessing
from cmbrl.inputs.reader import Field
from cmbrl.latent.representation import STORED_CLASSES, Representation
from cmbrl.model.conformal import CONFORMAL, Conformal
from cmbrl.params.methods import apply_method
from cmbrl.params.parse import override, without_folders
from cmbrl.params.schema import Params
from cmbrl.predictor.predictor import PREDICTOR, Predictor
from cmbrl.shortcuts.findings import Finding
from cmbrl.storage.ownership import MODEL, Output
from cmbrl.storage.parts import load_parts, save_parts
from cmbrl.storage.records import (
    Json,
    Trust,
    checksums,
    read_record,
    verify_checksums,
    write_record,
)
from cmbrl.storage.upgrades.outputs import mixes_versions
from cmbrl.utils.groups import Design
from cmbrl.utils.outputs import as_array
from cmbrl.utils.runtime import one_thread, resolve_device

_DEPLOYMENT = (
    *("expectations", "adaptation_validation", "adaptation", "threshold"),
    *("reliance", "removed_reliance"),
)


@dataclass(frozen=True)
class Model:
    """Predicts by the chain: preprocessing, latents, predictor, and any adaptation."""

    params: Params
    """With the method's presets applied."""
    preprocessing: Preprocessing
    representation: Representation
    blanket: Blanket
    predictor: Predictor
    validation: Json | None = None
    expectations: Expectations | None = None
    adaptation_validation: AdaptationValidation | None = None
    """A model of format version 1 has neither."""
    adaptation: Adaptation | None = None
    threshold: float | None = None
    """The probability of the positive class from which it is predicted."""
    conformal: Conformal | None = None
    """None before format version 3, and if too few rows were held out."""
    importances: list[float] | None = None
    """Of each latent, as it was trained. None before format version 3."""
    reliance: list[ConceptShare] | None = None
    """What its held-out predictions rely on, as it was trained. None before format version 4."""
    removed_reliance: list[ConceptShare] | None = None
    """What the shortcuts that the search removed from its latents consist of."""

    def with_threshold(self, threshold: float | None, goal: Goal | None = None) -> Self:
        """Set the threshold, and keep in the parameters the goal that it was chosen for."""
        name, value = goal or ("threshold", threshold)
        asked = {f"evaluation.{key}": value if key == name else None for key in GOALS}
        return replace(self, threshold=threshold, params=override(self.params, asked))

    @property
    def selected(self) -> list[int]:
        """The latents that the predictor takes: Phase II's blanket, and those that joined it."""
        return self.predictor.blanket

    @property
    def members(self) -> list[int]:
        """The blanket itself: the tests' answer, and the label scores that predict anything."""
        return [*self.blanket.members, *(i for i in self.selected if i >= self.blanket.latents)]

    @property
    def latent_count(self) -> int:
        """The number of Phase I's latents and Phase III's label scores."""
        return self.representation.count

    @property
    def used(self) -> list[int]:
        """The latents that decide a prediction: the blanket's, less any that the model ignores."""
        left_out, changed = self.predictor.left_out, self.adaptation
        used = [latent for i, latent in enumerate(self.selected) if i not in left_out]
        if changed is None:
            return used
        ignored = changed.ignored if self.representation.keeps_columns else set()
        return sorted(set(used).union(*(own.latents for own in changed.relearnt)) - ignored)

    def ignores(self, finding: Finding) -> bool:
        """Whether a suspect has no part in the predictions. Adaptation may have changed that."""
        if not finding.is_spread:
            return set(self.used).isdisjoint(finding.latents)
        relearnt = self.adaptation.relearnt if self.adaptation else []
        return finding.removed and not any(shortcut.covers(finding) for shortcut in relearnt)

    def shortcut_models(self) -> list[ShortcutModel]:
        """List the models of the suspects, each as it was relearnt or else as it was trained."""
        steps = [validated.step for validated in self.adaptation_validation or []]
        steps += self.adaptation.steps if self.adaptation else []
        found = [step.shortcut for step in steps if isinstance(step, Relearning)]
        return list({own.suspects[0].finding: own for own in found}.values())

    @property
    def wanted(self) -> list[int] | None:
        """The columns of the reader's values that the model reads. None stands for all."""
        if (columns := self.representation.columns_of(self.used)) is not None:
            return columns
        if self.adaptation is None or not (ignored := self.adaptation.ignored):
            return None
        return [i for i in range(len(self.preprocessing.reader.names)) if i not in ignored]

    def needed_fields(self) -> list[Field]:
        """List the user's columns that the model reads."""
        wanted, fields = self.wanted, self.preprocessing.reader.fields
        if wanted is None:
            return fields
        columns = set(wanted)
        return [field for field in fields if columns.intersection(field.columns)]

    @one_thread()
    def encode(self, x: Tensor, device: str) -> Tensor:
        """Compute every latent for scaled inputs."""
        inference = self.params.inference
        return self.representation.encode(x, inference, resolve_device(device), self.selected)

    @one_thread()
    def outputs(self, x: Tensor, device: str) -> Tensor:
        """Compute logits, or a standardised y, for scaled inputs."""
        return self.outputs_of_latents(self.all_latents(x, device))

    @one_thread()
    def outputs_and_regions(
        self, x: Tensor, device: str, level: float
    ) -> tuple[Tensor, Array | None]:
        """Compute the outputs, and their prediction intervals or sets if it is calibrated."""
        z = self.all_latents(x, device)
        output = self.outputs_of_latents(z)
        return output, self.regions(z, output, level)

    def regions(self, z: Tensor, output: Tensor, level: float) -> Array | None:
        """Give the ends of standardised intervals, or for classes the members of sets."""
        if self.conformal is None:
            return None
        inputs = self.predictor.inputs(z[:, self.selected])
        return self.conformal.regions(as_array(inputs), as_array(output), level)

    def repaired(self, x: Tensor) -> Tensor:
        """Mend the columns that adaptation found to be broken in the new domain."""
        for repair in self.adaptation.repairs if self.adaptation else []:
            x = repair(x)
        return x

    def outputs_of_latents(self, z: Tensor) -> Tensor:
        if not (self.adaptation and self.adaptation.steps):
            return self.predictor.outputs(z[:, self.selected])
        rows = self.predicted_rows(z)
        for step in self.adaptation.steps:
            rows = step(rows)
        return torch.from_numpy(rows.output).float()

    def predicted_rows(self, z: Tensor) -> PredictedRows:
        """Predict from all the latents as the model was trained, for the steps of adaptation."""
        own = z[:, self.selected]
        inputs, output = as_array(self.predictor.inputs(own)), as_array(self.predictor.outputs(own))
        return PredictedRows(as_array(z), inputs, output, np.empty(0), Design.of(len(z)))

    def all_latents(self, x: Tensor, device: str) -> Tensor:
        """Compute a column for every latent. Those of a VAE that are outside the blanket stay 0."""
        x = self.repaired(x)
        if self.representation.keeps_columns:
            return x
        z = x.new_zeros(len(x), self.latent_count)
        z[:, self.selected] = self.encode(x, device)[:, self.selected]
        return z

    def decode(self, output: Tensor) -> Array:
        """Give the number, or the most likely class unless there is a threshold."""
        target = self.preprocessing.target
        if self.threshold is None:
            return target.decode(output)
        positive = output.double().softmax(1)[:, 1] >= self.threshold
        return target.label_array()[positive.long().numpy()]

    def latent_names(self) -> list[str]:
        """Name every latent. Columns that serve as latents keep their names."""
        return self.representation.names(self.preprocessing.reader.names)

    def name_of(self, finding: Finding) -> str:
        """Name a shortcut by the user's own columns."""
        reader, names = self.preprocessing.reader, self.latent_names()
        if finding.name is not None:
            return finding.name
        if not self.representation.keeps_columns:
            return "a direction in the latents" if finding.is_spread else names[finding.latents[0]]
        if (sources := reader.sources) and (given := reader.given_names):
            others = {source for i, source in enumerate(sources) if i not in set(finding.latents)}
            names = [n if s in others else given[s] for n, s in zip(names, sources, strict=True)]
        distinct = list(dict.fromkeys(names[latent] for latent in finding.latents))
        if finding.kind == "direction":
            return f"a direction across {listing(distinct)}"
        return distinct[0]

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
            self.preprocessing.save(new)
            save_parts(new, "representation", representation=self.representation)
            BLANKET.save(self.blanket, new)
            PREDICTOR.save(self.predictor, new)
            save_parts(new, "deployment", **{name: getattr(self, name) for name in _DEPLOYMENT})
            if self.conformal:
                CONFORMAL.save(self.conformal, new)
            fields: Json = {"params": without_folders(self.params), "validation": self.validation}
            fields |= {"interface": self.interface(), "importances": self.importances}
            write_record(new, "model", {**fields, "checksums": checksums(new)})

    @classmethod
    def load(cls, folder: Path, trust: Trust = ()) -> Self:
        """Read a model's folder, or a run's. Format version 1 has no checksums to verify."""
        if (folder / "model" / "model.json").is_file():
            folder = folder / "model"
        fields, _ = read_record(folder, "model")
        verify_checksums(folder, recorded := fields.get("checksums", {}))
        if mixes_versions(folder):
            raise InputError(f"{folder} holds files of two models. Copy the whole folder again.")
        try:
            phase_1 = load_parts(folder, "representation", STORED_CLASSES, required=True)
            classes = (*DEPLOYMENT_CLASSES, ConceptShare)
            deployment = load_parts(folder, "deployment", classes) if recorded else {}
            return cls(
                apply_method(override(Params(), fields["params"])),
                Preprocessing.load(folder, trust),
                phase_1["representation"],
                BLANKET.load(folder),
                PREDICTOR.load(folder, trust),
                fields["validation"],
                **deployment,
                conformal=CONFORMAL.load(folder) if "conformal.json" in recorded else None,
                importances=fields.get("importances"),
            )
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"The model in {folder} is damaged ({error!r}).") from None
