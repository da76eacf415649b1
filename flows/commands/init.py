"""`cmbrl init`: a DVC project for a user's own data."""

import argparse
import shutil
import subprocess
from contextlib import chdir, suppress
from pathlib import Path

from cmbrl.errors import InputError
from cmbrl.flows.options import params_from
from cmbrl.flows.stages.dependencies import files_read, unwatched
from cmbrl.flows.stages.dvc_file import SOURCE, render_dvc
from cmbrl.inputs.nuisance import is_file_name
from cmbrl.params.file import render_params
from cmbrl.params.parse import override, value_of
from cmbrl.params.schema import BENCHMARKS, PATH_KEYS, Params

DVC_CONFIG = "[core]\n    analytics = false\n    check_update = false\n"
EXAMPLE = {"source": "example.csv", "target": "label", "domain": "site", "test_domain": "site-3"}


def main(args: argparse.Namespace) -> None:
    folder, params = args.folder, params_from(args)
    files = {}
    if args.data is None:
        params = override(params, {"data": EXAMPLE})
        files[EXAMPLE["source"]] = _example_table()
    elif not Path(args.data).exists() and args.data not in BENCHMARKS:
        raise InputError(f"There is no file or folder {args.data}.")
    for key in PATH_KEYS[args.data is None :]:
        if (given := value_of(params, key)) and (path := Path(given).expanduser()).exists():
            params = override(params, {key: _from_project(path, folder)})
    nuisance = [
        _from_project(Path(name).expanduser(), folder) if is_file_name(name) else name
        for name in params.data.nuisance
    ]
    params = override(params, {"data.nuisance": nuisance})
    for name in (*files, "params.yaml", "dvc.yaml"):
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists already. Choose another folder.")

    (folder / ".dvc").mkdir(parents=True, exist_ok=True)
    with chdir(folder):
        pipeline = render_dvc(checkout=False, files=_deps(params), adapt=params.evaluation.adapts)
    files |= {"params.yaml": render_params(params), "dvc.yaml": pipeline}
    optional = {
        ".dvc/config": DVC_CONFIG + "    no_scm = true\n" * (not _use_git(folder)),
        ".dvc/.gitignore": "/config.local\n/tmp\n/cache\n",
        ".dvcignore": ".cmbrl/\n.DS_Store\n",
        ".gitignore": "/outputs/\n/dvc_plots/\n",
    }
    for name, text in (files | optional).items():
        if not (folder / name).exists():
            (folder / name).write_text(text, "utf-8")
    print(
        f"Wrote params.yaml and dvc.yaml. Check the section `data`, then: cd {folder} && dvc repro"
    )


def _deps(params: Params) -> dict[str, list[str]]:
    """List each stage's files. What cannot be read yet, the stage adds when it runs."""
    deps = {"prepare": [] if params.data.source in BENCHMARKS else [SOURCE], "train_predictor": []}
    for stage, own in deps.items():
        with suppress(InputError):
            images = _images(params) if stage == "prepare" else None
            own += unwatched(files_read(stage, params, images), own, params)
    return deps


def _images(params: Params) -> list[str] | None:
    if params.data.image_column is None and not Path(params.data.source).is_dir():
        return None
    from cmbrl.datasets.sources import load_dataset

    return list(getattr(load_dataset(params.data, params.seed).x, "paths", ()))


def _from_project(path: Path, folder: Path) -> str:
    """Spell a path outside the project in full, since `dvc exp run --temp` works in a copy."""
    path, folder = path.parent.resolve() / path.name, folder.resolve()
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()


def _use_git(folder: Path) -> bool:
    """Start a repository, unless the folder is in one or git is missing."""
    if not shutil.which("git"):
        return False
    if subprocess.run(["git", "rev-parse"], cwd=folder, capture_output=True).returncode:
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True, capture_output=True)
    return True


def _example_table() -> str:
    from cmbrl.datasets.planted import planted_table

    table = planted_table(seed=0, rows=1_000)
    sites = [f"site-{number}" for number in table.domain]
    return str(table.x.round(3).assign(site=sites, label=table.y).to_csv(index=False))
