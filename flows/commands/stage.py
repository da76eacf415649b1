"""`cmbrl stage`: one stage of dvc.yaml. Each is a process, and imports only what it needs."""

import argparse
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from cmbrl.flows import servers
from cmbrl.flows.links import await_link, forget_waiting, keep_link, publish_link
from cmbrl.flows.stages.dependencies import complete_pipeline
from cmbrl.flows.stages.dvc_file import RUN_FILES, output_of, stage_folder
from cmbrl.flows.stores import create_prefect_store
from cmbrl.flows.tracking_process import Tracking
from cmbrl.flows.watching import Watcher, as_flow, run_name
from cmbrl.params.file import read_params
from cmbrl.params.methods import runs_tests
from cmbrl.params.schema import Params
from cmbrl.steps.graph import STAGES
from cmbrl.storage.files import SCRATCH_PREFIX

FLOW = "dvc repro"


def main(args: argparse.Namespace) -> None:
    name, params = args.name, read_params(Path("params.yaml"))
    servers.check_configured_servers()
    with Tracking() as tracking, ThreadPoolExecutor(1) as meanwhile:
        if name in ("evaluate", "adapt"):
            tracking.open_store()
        if name == "adapt":
            from cmbrl.flows.stages.adapting import run_adapt_stage

            return run_adapt_stage(params, tracking)
        names = (*RUN_FILES, "metrics.json", "model/model.json") if name == "evaluate" else ()
        output_of(name, Path(stage_folder(name))).check(*names)
        if name == "mi_tests":
            forget_waiting()
        # Without a server that is up, only the parallel tests are worth starting one for.
        needs_server = runs_tests(params) and not servers.running_prefect()
        if needs_server and name == "train_vae":
            meanwhile.submit(create_prefect_store)  # An error comes again where it is needed.
        address = servers.prefect_address() if needs_server and name == "mi_tests" else None
        _run(name, params, tracking, address)


def _run(name: str, params: Params, tracking: Tracking, address: Callable[[], str] | None) -> None:
    """`address` waits for a server that is starting, for the tests alone."""
    from cmbrl.flows.stages.running import check_learner, run_step, save_step
    from cmbrl.steps.job import Job

    folders = {step: Path(stage_folder(step)) for step in STAGES}
    job = Job(params, with_baseline=True, folders=folders)
    label = f"{run_name(params)} ({name})"
    _remove_unfinished(folders["prepare"].parent)

    def tests_as_flow(test: Callable[[int], Any], latents: Sequence[int]) -> list[Any]:
        assert address is not None
        import_module("prefect.flow_engine")  # While the server starts.

        def tests(watcher: Watcher) -> list[Any]:
            if watcher.run_id:
                await_link(watcher.run_id)
            return watcher.map(test, latents)

        return as_flow(address(), FLOW, run_name(params), tests, params.workers)

    def work(watcher: Watcher) -> Watcher:
        if address:
            replace(job, map=tests_as_flow).run(name)
        else:
            run_step(job, name, watcher)
        complete_pipeline(
            name, params, job.product(name).summary.paths if name == "prepare" else []
        )
        if name == "prepare":
            check_learner(job)
        save_step(job, name, folders[name])
        return watcher

    watcher = as_flow(servers.running_prefect(), FLOW, label, work, params.workers)
    if name == "evaluate":
        from cmbrl.flows.reproduction import conclude

        if link := conclude(job, folders[name], tracking):
            publish_link(watcher, "run", link)
            keep_link(link)


def _remove_unfinished(stages: Path) -> None:
    """Delete what a killed stage was writing, which may be a copy of the training rows."""
    stages.mkdir(parents=True, exist_ok=True)
    for scratch in list(stages.rglob(f"{SCRATCH_PREFIX}*")):
        shutil.rmtree(scratch, ignore_errors=True)
