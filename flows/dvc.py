"""dvc.yaml: its text for this repository and for a user's project, and the files that it watches.

Paths start at the project, which is the working directory.
"""

import io
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from cmbrl.inputs.nuisance import is_file_name
from cmbrl.params.parse import value_of
from cmbrl.params.schema import BENCHMARKS, PATH_KEYS, Params
from cmbrl.steps.graph import SHARED_CODE, STAGES, Stage
from cmbrl.storage.files import staged_folder
from cmbrl.storage.ownership import MANIFEST, Output
from cmbrl.utils.plugins import is_import_path, is_installed, source_files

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
FILE_PARAMS = {
    "prepare": PATH_KEYS,
    "train_vae": ("latent.prior",),
    "mi_tests": ("blanket.test",),
    "verify": ("blanket.test",),
    "train_predictor": ("method", "predictor.learner", "predictor.objective"),
}
"""The parameters by which a stage may read a file, a folder or a module."""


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


def files_read(stage: str, params: Params, images: Iterable[str] | None = None) -> list[Path]:
    """List the user's files that a stage reads, with the folders of those images."""
    found = []
    for key in FILE_PARAMS.get(stage, ()):
        name = value_of(params, key) or ""
        if is_import_path(name):
            found += [file for file in source_files(name) if not is_installed(file)]
        elif name and key in PATH_KEYS and (path := Path(name).expanduser()).exists():
            found += [path, *_beside_weights(path)]
    if stage == "prepare":
        found += [Path(name).expanduser() for name in params.data.nuisance if is_file_name(name)]
    if params.data.source not in BENCHMARKS:
        found += _folders_of(images or ())
    apart = (path for path in found if not Path.cwd().is_relative_to(path.resolve()))
    return list(dict.fromkeys(map(_from_project, apart)))


def _beside_weights(path: Path) -> list[Path]:
    config = path.with_name("config.json") if path.suffix == ".safetensors" else None
    return [config] if config and config.exists() else []


def _folders_of(images: Iterable[str]) -> list[Path]:
    """Cover the images with few folders. One that holds the project would hold its outputs too."""
    project, by_folder = Path.cwd(), defaultdict(list)
    for image in images:
        if not image.startswith("data:"):
            by_folder[os.path.dirname(image)].append(image)
    branches = defaultdict(list)
    for name, own in by_folder.items():
        folder = Path(name).resolve()  # DVC does not follow a link to a folder.
        if project.is_relative_to(folder):
            paths = list(filter(Path.is_file, (folder / os.path.basename(image) for image in own)))
        else:
            paths = [folder] if folder.is_dir() else []
        for path in paths:
            shared = len(Path(os.path.commonpath([project, path])).parts)
            branches[path.parts[: shared + 1]].append(path)
    return [Path(os.path.commonpath(paths)) for paths in branches.values()]


def _from_project(path: Path) -> Path:
    """Spell a path outside the project in full, since `dvc exp run --temp` works in a copy."""
    path = Path(os.path.abspath(path))
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def unwatched(paths: Iterable[Path], deps: Sequence[str], params: Params) -> list[str]:
    """Spell, as dvc.yaml must, those of the paths that lie in none of the dependencies."""
    watched = {
        _real(Path(dep.replace(SOURCE, params.data.source).replace("\\$", "$"))) for dep in deps
    }
    missing = []
    for path in paths:
        real = _real(path)
        if watched.isdisjoint([real, *real.parents]):
            watched.add(real)
            missing.append(path.as_posix().replace("${", "\\${"))
    return missing


def _real(path: Path) -> Path:
    path = path.expanduser()
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def complete_pipeline(stage: str, params: Params, images: Iterable[str] | None) -> None:
    """Add to dvc.yaml what a stage has read, if params.yaml or the data has come to name more."""
    pipeline, paths = Path("dvc.yaml"), files_read(stage, params, images)
    if not (paths and pipeline.exists()):
        return
    yaml = YAML()
    yaml.preserve_quotes = True
    content = yaml.load(pipeline.read_text("utf-8-sig"))
    entry = content.get("stages", {}).get(stage)
    if entry is not None and (missing := unwatched(paths, entry.get("deps", []), params)):
        entry["deps"] = entry.get("deps", [])
        entry["deps"].extend(missing)
        with staged_folder(Path()) as new:
            (new / pipeline).write_text(as_yaml(content), "utf-8")
        print(f"Added to the deps of {stage} in dvc.yaml: {', '.join(missing[:10])}")
