"""`cmbrl run`: all six stages in one process. Their working files are deleted at the end."""

import argparse
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from cmbrl.flows import servers
from cmbrl.flows.folders import check_output_folder
from cmbrl.flows.options import params_from
from cmbrl.flows.stages.graph import STAGES
from cmbrl.flows.stores import stores_created_meanwhile
from cmbrl.flows.watching import Watcher, as_flow, prefect_address, run_name
from cmbrl.params.methods import runs_tests


def main(args: argparse.Namespace) -> None:
    params = params_from(args)
    check_output_folder(args.out, "model/model.json", "cmbrl run")
    servers.check_configured_servers()
    from cmbrl.flows.stages.job import Job

    with tempfile.TemporaryDirectory(prefix="cmbrl-") as work:
        job = Job(params, {name: Path(work, name) for name in STAGES} | {"evaluate": args.out})
        job.run("prepare")  # Bad data is refused before any server starts.
        label = run_name(params)

        def stages(watcher: Watcher, *names: str) -> None:
            for name in names:
                watcher.step(name, partial(replace(job, watcher=watcher).run, name))

        rest = list(STAGES)[1:]
        if url := servers.running_prefect():
            as_flow(url, "cmbrl run", label, lambda w: stages(w, *rest), params.workers)
        else:
            # A temporary server starts while the VAE trains, and serves the tests alone.
            with (
                prefect_address() if runs_tests(params) else nullcontext(lambda: None) as address,
                stores_created_meanwhile(prefect=False),
            ):
                job.run("train_vae")
                as_flow(
                    address(), "mi_tests", label, lambda w: stages(w, "mi_tests"), params.workers
                )
                stages(Watcher(), *rest[2:])
        from cmbrl.flows.reproduction import conclude

        conclude(job)
