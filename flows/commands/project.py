"""`cmbrl init` writes a DVC project for a user's data, and `cmbrl stage` runs one of its stages.

Each stage is a process, which imports only what it needs.
"""

import argparse
import shutil
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from cmbrl.errors import InputError
from cmbrl.flows import servers
from cmbrl.flows.dvc import (
    RUN_FILES,
    SOURCE,
    complete_pipeline,
    files_read,
    output_of,
    render_dvc,
    stage_folder,
    unwatched,
)
from cmbrl.flows.environment import create_prefect_store
from cmbrl.flows.options import params_from
from cmbrl.flows.training import check_learner, conclude, run_step, save_step
from cmbrl.flows.watching import Watcher, as_flow, await_link, forget_waiting, keep_link, run_name
from cmbrl.inputs.nuisance import is_file_name
from cmbrl.params.file import read_params, render_params
from cmbrl.params.methods import runs_tests
from cmbrl.params.parse import override, value_of
from cmbrl.params.schema import BENCHMARKS, PATH_KEYS, Params
from cmbrl.steps.graph import STAGES
from cmbrl.steps.job import Job
from cmbrl.storage.files import SCRATCH_PREFIX

FLOW = "dvc repro"
DVC_CONFIG = "[core]\n    analytics = false\n    check_update = false\n"
EXAMPLE = {"source": "example.csv", "target": "label", "domain": "site", "test_domain": "site-3"}


def init(args: argparse.Namespace) -> None:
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
    from cmbrl.datasets.synthetic import planted_table

    table = planted_table(seed=0, rows=1_000)
    sites = [f"site-{number}" for number in table.domain]
    return str(table.x.round(3).assign(site=sites, label=table.y).to_csv(index=False))


def stage(args: argparse.Namespace) -> None:
    name, params = args.name, read_params(Path("params.yaml"))
    servers.check_configured_servers()
    if name == "adapt":
        from cmbrl.flows.commands.adaptation import run_adapt_stage

        return run_adapt_stage(params)
    folders = {step: Path(stage_folder(step)) for step in STAGES}
    files = (*RUN_FILES, "metrics.json", "model/model.json") if name == "evaluate" else ()
    output_of(name, folders[name]).check(*files)
    _remove_unfinished(folders["prepare"].parent)
    job, url = Job(params, with_baseline=True, folders=folders), servers.running_prefect()
    # Without a server that is up, only the parallel tests are worth starting one for.
    starts_server = url is None and runs_tests(params)
    if name == "mi_tests":
        forget_waiting()

    def work(watcher: Watcher) -> Watcher:
        if starts_server and name == "mi_tests":
            replace(job, map=_map_on_temporary_server(params)).run(name)
        else:
            run_step(job, name, watcher)
        images = job.product(name).summary.paths if name == "prepare" else []
        complete_pipeline(name, params, images)
        if name == "prepare":
            check_learner(job)
        save_step(job, name, folders[name])
        return watcher

    with ThreadPoolExecutor(1) as meanwhile:
        if starts_server and name == "train_vae":
            meanwhile.submit(create_prefect_store)  # An error comes again where it is needed.
        watcher = as_flow(url, FLOW, f"{run_name(params)} ({name})", work, params.workers)
    if name == "evaluate" and (link := conclude(job, folders[name], watcher)):
        keep_link(link)


def _map_on_temporary_server(params: Params) -> Callable[..., list[Any]]:
    """Start a server now, and return a `Job.map` that waits for it and runs the tests as a flow."""
    address = servers.prefect_address()

    def map_as_flow(test: Callable[[int], Any], latents: Sequence[int]) -> list[Any]:
        def tests(watcher: Watcher) -> list[Any]:
            if watcher.run_id:
                await_link(watcher.run_id)
            return watcher.map(test, latents)

        return as_flow(address(), FLOW, run_name(params), tests, params.workers)

    return map_as_flow


def _remove_unfinished(stages: Path) -> None:
    """Delete what a killed stage was writing, which may be a copy of the training rows."""
    stages.mkdir(parents=True, exist_ok=True)
    for scratch in list(stages.rglob(f"{SCRATCH_PREFIX}*")):
        shutil.rmtree(scratch, ignore_errors=True)
