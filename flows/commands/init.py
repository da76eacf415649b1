"""`cmbrl init`: a DVC project for a user's own data."""

import argparse
import shutil
import subprocess
from pathlib import Path

from cmbrl.errors import InputError
from cmbrl.flows.options import params_from
from cmbrl.flows.stages.dvc_file import render_dvc
from cmbrl.params.file import render_params
from cmbrl.params.parse import override, value_of
from cmbrl.params.schema import BENCHMARKS, PATH_KEYS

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
    own_data = params.data.source not in BENCHMARKS
    pipeline = render_dvc(checkout=False, data=own_data, adapt=params.evaluation.adapts)
    files |= {"params.yaml": render_params(params), "dvc.yaml": pipeline}
    for name in files:
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists already. Choose another folder.")

    (folder / ".dvc").mkdir(parents=True, exist_ok=True)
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
