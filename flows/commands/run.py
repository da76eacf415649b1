"""`cmbrl run`: all six steps in one process. Only the outputs are ever written to disk."""

import argparse
import json
from functools import partial
from pathlib import Path

from cmbrl.flows import servers
from cmbrl.flows.links import publish_link
from cmbrl.flows.options import params_from
from cmbrl.flows.tracking_process import Tracking
from cmbrl.flows.watching import Watcher, as_flow, run_name
from cmbrl.params.parse import override
from cmbrl.params.schema import Params
from cmbrl.steps.graph import STAGES
from cmbrl.storage.ownership import Output


def main(args: argparse.Namespace) -> None:
    params = params_from(args)
    Output(args.out, "cmbrl run").check()
    params = _with_tags(params, args.out)
    servers.check_configured_servers()
    with Tracking() as tracking:
        tracking.start()
        from cmbrl.flows.reproduction import conclude
        from cmbrl.flows.stages.running import check_learner, run_step, save_step
        from cmbrl.steps.job import Job

        job = Job(params, with_baseline=True)
        unseen = job.run("prepare").test.domains  # Bad data is refused before any server starts.
        check_learner(job)
        tracking.open_store()

        def work(watcher: Watcher) -> Watcher:
            for name in list(STAGES)[1:]:
                watcher.step(name, partial(run_step, job, name, watcher))
            return watcher

        url = servers.prefect_address()() if args.prefect else servers.running_prefect()
        watcher = as_flow(url, "cmbrl run", run_name(params, *unseen), work, params.workers)
        save_step(job, "evaluate", args.out)
        if link := conclude(job, args.out, tracking):
            publish_link(watcher, "run", link)


def _with_tags(params: Params, out: Path) -> Params:
    """A latent's bare name means the one in the report that this run replaces, if there is one."""
    if not (params.data.nuisance and (out / "metrics.json").is_file()):
        return params
    latents = json.loads((out / "metrics.json").read_bytes()).get("latents", [])
    tagged = {own["name"]: own["strike"] for own in latents if own["strike"]}
    names = [tagged.get(name.strip().lower(), name) for name in params.data.nuisance]
    return override(params, {"data.nuisance": names})
