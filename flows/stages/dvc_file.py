"""The text of dvc.yaml, for this repository and for a user's project."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from cmbrl.steps.graph import SHARED_CODE, STAGES, Stage
from cmbrl.storage.ownership import MANIFEST, Output

OUTPUTS, ADAPTED = "outputs", "outputs/adapted"
SOURCE = "${data.source}"
PLOTS = {
    "vae": {
        "x": "step",
        "y": "reconstruction",
        "title": "Phase I: reconstruction loss (a table needs no VAE, and has none)",
    },
    "information": {
        "template": "scatter",
        "x": "latent",
        "y": "estimate",
        "title": "Phase II: mutual information given the blanket, in nats",
    },
    "predictor": {"x": "step", "y": "held_out_loss", "title": "Phase III: held-out loss"},
}


RUN_FILES = ("report.html", "tests.csv", *(f"plots/{name}.csv" for name in PLOTS))
"""What a run writes beside its model and its metrics."""


def output_of(step: str, folder: Path) -> Output:
    """The last stage writes what `cmbrl run` does, into a folder that also holds the others'."""
    return Output(folder, "cmbrl run" if step == "evaluate" else "cmbrl stage", exclusive=False)


def stage_folder(name: str) -> str:
    return OUTPUTS if name == "evaluate" else f"{OUTPUTS}/stages/{name}"


def _entry(stage: Stage, checkout: bool, files: Sequence[str]) -> dict[str, Any]:
    deps = [stage_folder(need) for need in stage.needs]
    if checkout:
        deps += [f"cmbrl/steps/{stage.name}.py"]
        deps += [f"cmbrl/{path}" for path in sorted({*stage.code, *SHARED_CODE})]
    deps += files
    entry: dict[str, Any] = {"cmd": f"cmbrl stage {stage.name}", "deps": deps}
    if stage.name != "evaluate":
        return entry | {"params": list(stage.params), "outs": [stage_folder(stage.name)]}
    return entry | {
        "params": [{"params.yaml": None}],
        # DVC deletes each of these first, so plots/, where users put figures, is not one.
        "outs": [f"{OUTPUTS}/{name}" for name in ("model", *RUN_FILES, MANIFEST)],
        "metrics": [f"{OUTPUTS}/metrics.json"],
    }


ADAPT_STAGE = {
    "cmd": "cmbrl stage adapt",
    "deps": [stage_folder("prepare"), f"{OUTPUTS}/model"],
    "params": [{"params.yaml": None}],
    # As `metrics`, the file would make `dvc metrics show` complain until this stage has run.
    "outs": [f"{ADAPTED}/{name}" for name in ("model", "adaptation.json", MANIFEST)],
}
"""It is optional, and the only stage whose model sees the unseen domain."""


def render_adapt_dvc() -> str:
    """Write the checkout's adapt/dvc.yaml, which a plain `dvc repro` does not run."""
    return as_yaml({"stages": {"adapt": {"wdir": "..", **ADAPT_STAGE}}})


def render_dvc(
    *, checkout: bool, files: Mapping[str, Sequence[str]] | None = None, adapt: bool = False
) -> str:
    """Write the text of dvc.yaml.

    In the checkout, stages depend on their code. In a user's project, each on its `files`.
    """
    stages = {name: _entry(s, checkout, (files or {}).get(name, ())) for name, s in STAGES.items()}
    content = {
        "stages": stages | ({"adapt": ADAPT_STAGE} if adapt else {}),
        "plots": [{f"{OUTPUTS}/plots/{name}.csv": plot} for name, plot in PLOTS.items()],
    }
    return as_yaml(content)


def as_yaml(content: dict[str, Any]) -> str:
    text, yaml = io.StringIO(), YAML()
    yaml.width = 4_096
    yaml.indent(sequence=4, offset=2)
    yaml.dump(content, text)
    return text.getvalue()
