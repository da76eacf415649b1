"""`cmbrl stage`: one stage of dvc.yaml."""

import argparse
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from cmbrl.flows import servers
from cmbrl.flows.stages.dvc_file import stage_folder
from cmbrl.flows.stages.graph import STAGES
from cmbrl.flows.stores import stores_created_meanwhile
from cmbrl.flows.watching import Watcher, as_flow, prefect_address, run_name
from cmbrl.params.file import read_params
from cmbrl.params.methods import runs_tests


def main(args: argparse.Namespace) -> None:
    params = read_params(Path("params.yaml"))
    servers.check_configured_servers()
    if args.name == "prepare":
        _warn_if_untracked(params.data.source)
    # Without a server that is up, only the stage with parallel tasks is worth starting one for.
    fans_out = args.name == "mi_tests" and runs_tests(params)
    is_long = args.name == "train_vae"
    with (
        prefect_address() if fans_out else nullcontext(servers.running_prefect) as address,
        stores_created_meanwhile(prefect=runs_tests(params)) if is_long else nullcontext(),
    ):
        from cmbrl.flows.stages.job import Job

        job = Job(params, {name: Path(stage_folder(name)) for name in STAGES})

        def work(watcher: Watcher) -> None:
            replace(job, watcher=watcher).run(args.name)

        as_flow(address(), args.name, f"{args.name}: {run_name(params)}", work, params.workers)
    if args.name == "evaluate":
        from cmbrl.flows.reproduction import conclude

        conclude(job)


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
