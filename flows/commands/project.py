"""`cmbrl init` writes a DVC project for a user's data, and `cmbrl stage` runs one of its stages.

Each stage is a process, which imports only what it needs.
"""

import argparse
import shutil
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import chdir, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar
from uuid import UUID

from cmbrl.errors import InputError
from cmbrl.flows import dvc, servers
from cmbrl.flows.environment import create_prefect_store, created_home, link_artifact
from cmbrl.flows.options import params_from
from cmbrl.flows.training import check_learner, conclude, output_of, run_name, run_steps
from cmbrl.params.file import read_params, render_params
from cmbrl.params.methods import runs_tests
from cmbrl.params.parse import override
from cmbrl.params.schema import BENCHMARKS, Params
from cmbrl.steps.job import Job
from cmbrl.storage.files import SCRATCH_PREFIX, staged_folder, write_json
from cmbrl.utils.plugins import is_import_path

T = TypeVar("T")
FLOW = "dvc repro"
TESTS_FLOW_RUN = dvc.FOLDERS["mi_tests"] / "flow_run.txt"
"""The tests' flow run on a temporary server. It gets its link to MLflow stages later."""
DVC_CONFIG = "[core]\n    analytics = false\n    check_update = false\n"
EXAMPLE = {"source": "example.csv", "target": "label", "domain": "site", "test_domain": "site-3"}


def init(args: argparse.Namespace) -> None:
    folder, files = args.folder, {}
    params = dvc.with_paths(params_from(args), lambda path: dvc.from_project(path, folder))
    if args.data is None:
        params = override(params, {"data": EXAMPLE})
        files[EXAMPLE["source"]] = _example_table()
    is_file = not (params.data.source in BENCHMARKS or is_import_path(params.data.source))
    if is_file and args.data is not None and not Path(args.data).exists():
        raise InputError(f"There is no file or folder {args.data}.")
    files["params.yaml"], adapts = render_params(params), params.evaluation.adapts
    files["dvc.yaml"] = dvc.render_dvc(checkout=False, reads_source=is_file, adapt=adapts)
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
    for name in dvc.FILE_PARAMS:
        # What cannot be read yet, the stage adds when it runs.
        with chdir(folder), suppress(InputError):
            dvc.complete_pipeline(name, params, _images(params) if name == "prepare" else ())
    print(
        f"Wrote params.yaml and dvc.yaml. Check the section `data`, then: cd {folder} && dvc repro"
    )


def _images(params: Params) -> list[str]:
    if params.data.image_column is None and not Path(params.data.source).is_dir():
        return []
    from cmbrl.datasets.sources import load_dataset

    return list(getattr(load_dataset(params.data, params.seed).x, "paths", ()))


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
    folder = dvc.FOLDERS[name]
    files = (*dvc.RUN_FILES, "metrics.json", "model/model.json") if name == "evaluate" else ()
    output_of(name, folder).check(*files)
    (dvc.OUTPUTS / "stages").mkdir(parents=True, exist_ok=True)
    # What a killed stage was writing may be a copy of the training rows.
    for scratch in list(dvc.OUTPUTS.glob(f"stages/**/{SCRATCH_PREFIX}*")):
        shutil.rmtree(scratch, ignore_errors=True)

    job, url = Job(params, with_baseline=True, folders=dvc.FOLDERS), servers.running_prefect()
    # Without a server that is up, only the parallel tests are worth starting one for.
    starts_server = url is None and runs_tests(params)
    with ThreadPoolExecutor(1) as meanwhile:
        if starts_server and name == "train_vae":
            meanwhile.submit(create_prefect_store)  # An error comes again where it is needed.
        if starts_server and name == "mi_tests":
            address = meanwhile.submit(servers.prefect_address)
            job = replace(job, map=partial(_map_as_flow, params, address))
        flow_run = run_steps(job, [name], folder, url, FLOW, f"{run_name(params)} ({name})")

    images = job.product(name).summary.paths if name == "prepare" else ()
    if added := dvc.complete_pipeline(name, params, images or ()):
        print(f"Added to the deps of {name} in dvc.yaml: {', '.join(added[:10])}")
    if name == "prepare":
        check_learner(job)
    link = conclude(job, folder, url, flow_run) if name == "evaluate" else None
    if link and TESTS_FLOW_RUN.exists():
        with staged_folder(created_home() / "links") as new:  # `cmbrl ui` publishes it.
            write_json(new / f"{UUID(TESTS_FLOW_RUN.read_text())}.json", link_artifact("run", link))


def _map_as_flow(
    params: Params, address: Future[str], test: Callable[[int], T], latents: Sequence[int]
) -> list[T]:
    """Wait for the temporary server, and run the tests as a flow on it."""
    from cmbrl.flows.prefect import RunOnce, map_as_tasks, run_as_flow

    work = RunOnce(partial(map_as_tasks, test, latents))
    results = run_as_flow(address.result(), FLOW, run_name(params), work, params.workers)
    if work.flow_run:
        TESTS_FLOW_RUN.parent.mkdir(exist_ok=True)
        TESTS_FLOW_RUN.write_text(work.flow_run)
    return results
