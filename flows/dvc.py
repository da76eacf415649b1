"""dvc.yaml: its text for this repository and for a user's project, and the files that it watches.

Paths start at the project, which is the working directory.
"""

import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from cmbrl.inputs.nuisance import is_file_name
from cmbrl.params.parse import override, value_of
from cmbrl.params.schema import BENCHMARKS, PATH_KEYS, Params
from cmbrl.steps.graph import SHARED_CODE, STAGES
from cmbrl.storage.files import staged_folder
from cmbrl.storage.ownership import MANIFEST
from cmbrl.utils.plugins import is_import_path, is_installed, source_files

OUTPUTS, ADAPTED = Path("outputs"), Path("outputs/adapted")
FOLDERS = {name: OUTPUTS / "stages" / name for name in STAGES} | {"evaluate": OUTPUTS}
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
ADAPT_STAGE = {
    "cmd": "cmbrl stage adapt",
    "deps": [str(FOLDERS["prepare"]), f"{OUTPUTS}/model"],
    "params": [{"params.yaml": None}],
    # As `metrics`, the file would make `dvc metrics show` complain until this stage has run.
    "outs": [f"{ADAPTED}/{name}" for name in ("model", "adaptation.json", MANIFEST)],
}
"""It is optional, and the only stage whose model sees the unseen domain."""


def render_adapt_dvc() -> str:
    """Write the checkout's adapt/dvc.yaml, which a plain `dvc repro` does not run."""
    return as_yaml({"stages": {"adapt": {"wdir": "..", **ADAPT_STAGE}}})


def render_dvc(*, checkout: bool, reads_source: bool = False, adapt: bool = False) -> str:
    """Write the text of dvc.yaml. Only in the checkout do stages depend on their code."""
    stages: dict[str, Any] = {}
    for name, stage in STAGES.items():
        deps = [str(FOLDERS[need]) for need in stage.needs]
        if checkout:
            code = [f"steps/{name}.py", *sorted({*stage.code, *SHARED_CODE})]
            deps += [f"cmbrl/{path}" for path in code]
        stages[name] = {"cmd": f"cmbrl stage {name}", "deps": deps}
        stages[name] |= {"params": list(stage.params), "outs": [str(FOLDERS[name])]}
    if reads_source:
        stages["prepare"]["deps"].append(SOURCE)
    stages["evaluate"] |= {
        "params": [{"params.yaml": None}],
        # DVC deletes each of these first, so plots/, where users put figures, is not one.
        "outs": [f"{OUTPUTS}/{name}" for name in ("model", *RUN_FILES, MANIFEST)],
        "metrics": [f"{OUTPUTS}/metrics.json"],
    }
    if adapt:
        stages["adapt"] = ADAPT_STAGE
    plots = [{f"{OUTPUTS}/plots/{name}.csv": plot} for name, plot in PLOTS.items()]
    return as_yaml({"stages": stages, "plots": plots})


def as_yaml(content: dict[str, Any]) -> str:
    text, yaml = io.StringIO(), YAML()
    yaml.width = 4_096
    yaml.indent(sequence=4, offset=2)
    yaml.dump(content, text)
    return text.getvalue()


def with_paths(params: Params, spell: Callable[[Path], Path]) -> Params:
    """Spell anew the parameters that name files, for use from another working directory."""
    names = {key: value_of(params, key) for key in PATH_KEYS}
    if params.data.source in BENCHMARKS:
        source = names.pop("data.source")
        names["data.folder"] = names["data.folder"] or (source if Path(source).is_dir() else None)
    paths = {key: Path(name).expanduser() for key, name in names.items() if name}
    params = override(params, {key: str(spell(own)) for key, own in paths.items() if own.exists()})
    nuisance = [
        str(spell(Path(name).expanduser())) if is_file_name(name) else name
        for name in params.data.nuisance
    ]
    return override(params, {"data.nuisance": nuisance})


def from_project(path: Path, project: Path = Path()) -> Path:
    """Spell a path outside the project in full, since `dvc exp run --temp` works in a copy."""
    path, project = path.parent.resolve() / path.name, project.resolve()
    return path.relative_to(project) if path.is_relative_to(project) else path


def files_read(stage: str, params: Params, images: Iterable[str] = ()) -> list[Path]:
    """List the user's files that a stage reads, with the folders of those images."""
    found = []
    for key in FILE_PARAMS.get(stage, ()):
        name = value_of(params, key) or ""
        if is_import_path(name):
            found += [file for file in source_files(name) if not is_installed(file)]
        elif name and key in PATH_KEYS and (path := Path(name).expanduser()).exists():
            found.append(path)
            if path.suffix == ".safetensors":
                found += path.parent.glob("config.json")
    if stage == "prepare":
        found += [Path(name).expanduser() for name in params.data.nuisance if is_file_name(name)]
    if params.data.source not in BENCHMARKS:
        found += _folders_of(images)
    return [from_project(path) for path in found if not Path.cwd().is_relative_to(path.resolve())]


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


def complete_pipeline(stage: str, params: Params, images: Iterable[str] = ()) -> list[str]:
    """Add to dvc.yaml the files that a stage reads and none of its deps holds, and list those."""
    pipeline, paths = Path("dvc.yaml"), files_read(stage, params, images)
    if not (paths and pipeline.exists()):
        return []
    yaml = YAML()
    yaml.preserve_quotes = True
    content = yaml.load(pipeline.read_text("utf-8-sig"))
    if stage not in content.get("stages", {}):
        return []
    deps, added = content["stages"][stage].setdefault("deps", []), []
    watched = {_real(dep.replace(SOURCE, params.data.source).replace("\\$", "$")) for dep in deps}
    for path in paths:
        real = _real(path)
        if watched.isdisjoint([real, *real.parents]):
            watched.add(real)
            added.append(path.as_posix().replace("${", "\\${"))
    if added:
        deps.extend(added)
        with staged_folder(Path()) as new:
            (new / pipeline).write_text(as_yaml(content), "utf-8")
    return added


def _real(name: str | Path) -> Path:
    path = Path(name).expanduser()
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name
