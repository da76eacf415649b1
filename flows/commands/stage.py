"""`cmbrl stage`: one stage of dvc.yaml."""

import argparse
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

from cmbrl.flows import servers
from cmbrl.flows.stages.dvc_file import RUN_FILES, output_of, stage_folder
from cmbrl.flows.stores import stores_created_meanwhile
from cmbrl.flows.watching import Watcher, as_flow, prefect_address, run_name
from cmbrl.params.file import read_params
from cmbrl.params.methods import runs_tests
from cmbrl.steps.graph import STAGES
from cmbrl.storage.files import SCRATCH_PREFIX


def main(args: argparse.Namespace) -> None:
    params = read_params(Path("params.yaml"))
    servers.check_configured_servers()
    if args.name == "adapt":
        from cmbrl.flows.stages.adapting import run_adapt_stage

        return run_adapt_stage(params)
    names = (*RUN_FILES, "metrics.json", "model/model.json") if args.name == "evaluate" else ()
    output_of(args.name, Path(stage_folder(args.name))).check(*names)
    if args.name == "prepare":
        _warn_if_untracked(params.data.source)
    # Without a server that is up, only the stage with parallel tasks is worth starting one for.
    fans_out = args.name == "mi_tests" and runs_tests(params)
    is_long = args.name == "train_vae"
    with (
        prefect_address() if fans_out else nullcontext(servers.running_prefect) as address,
        stores_created_meanwhile(prefect=runs_tests(params)) if is_long else nullcontext(),
    ):
        from cmbrl.flows.stages.running import check_learner, run_step, save_step
        from cmbrl.steps.job import Job

        folders = {name: Path(stage_folder(name)) for name in STAGES}
        job = Job(params, with_baseline=True, folders=folders)
        _remove_unfinished(folders["prepare"].parent)
        if fans_out:
            _import_for_training()

        def work(watcher: Watcher) -> None:
            run_step(job, args.name, watcher)
            if args.name == "prepare":
                check_learner(job)
            save_step(job, args.name, folders[args.name])

        as_flow(address(), args.name, f"{args.name}: {run_name(params)}", work, params.workers)
    if args.name == "evaluate":
        from cmbrl.flows.reproduction import conclude

        conclude(job, folders["evaluate"])


def _import_for_training() -> None:
    """Spend the wait for Prefect's server on the imports that the first training step causes."""
    import sklearn.model_selection  # noqa: F401
    import torch

    torch.optim.AdamW([torch.zeros(1)])


def _remove_unfinished(stages: Path) -> None:
    """Delete what a killed stage was writing, which may be a copy of the training rows."""
    stages.mkdir(parents=True, exist_ok=True)
    for scratch in list(stages.rglob(f"{SCRATCH_PREFIX}*")):
        shutil.rmtree(scratch, ignore_errors=True)


def _warn_if_untracked(source: str) -> None:
    pipeline = Path("dvc.yaml")
    if Path(source).exists() and pipeline.exists():
        text = pipeline.read_text("utf-8")
        if "${data.source}" not in text and source not in text:
            print(
                f"warning: dvc.yaml does not depend on {source}, so DVC will not notice when it "
                "changes. `cmbrl init` makes a project that does.",
                file=sys.stderr,
            )
