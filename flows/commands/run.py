"""`cmbrl run`: all six steps in one process. Only the outputs are ever written to disk."""

import argparse
from contextlib import nullcontext
from functools import partial

from cmbrl.flows import servers
from cmbrl.flows.links import publish_link
from cmbrl.flows.options import params_from
from cmbrl.flows.stores import stores_created_meanwhile
from cmbrl.flows.watching import Watcher, as_flow, prefect_address, run_name
from cmbrl.params.methods import runs_tests
from cmbrl.steps.graph import STAGES
from cmbrl.storage.ownership import Output


def main(args: argparse.Namespace) -> None:
    params = params_from(args)
    Output(args.out, "cmbrl run").check()
    servers.check_configured_servers()
    from cmbrl.flows.stages.running import check_learner, run_step, save_step
    from cmbrl.steps.job import Job

    job = Job(params, with_baseline=True)
    unseen = job.run("prepare").test.domains  # Bad data is refused before any server starts.
    label = run_name(params, *unseen)
    check_learner(job)

    def steps(watcher: Watcher, *names: str) -> Watcher:
        for name in names:
            watcher.step(name, partial(run_step, job, name, watcher))
        return watcher

    rest, watcher = list(STAGES)[1:], Watcher()
    if url := servers.running_prefect():
        watcher = as_flow(url, "cmbrl run", label, lambda w: steps(w, *rest), params.workers)
    else:
        # A temporary server starts while the VAE trains, and serves the tests alone.
        with (
            prefect_address() if runs_tests(params) else nullcontext(lambda: None) as address,
            stores_created_meanwhile(prefect=False),
        ):
            job.run("train_vae")
            as_flow(address(), "mi_tests", label, lambda w: steps(w, "mi_tests"), params.workers)
            job.run_all()
    save_step(job, "evaluate", args.out)
    from cmbrl.flows.reproduction import conclude

    if link := conclude(job, args.out):
        publish_link(watcher, "run", link)
