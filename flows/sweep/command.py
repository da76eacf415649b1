"""`cmbrl sweep`: run a sweep now or, with `--serve`, wait as a Prefect deployment."""

import argparse
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.deployments.runner import DeploymentApplyError
from prefect.runtime import flow_run
from prefect.types.entrypoint import EntrypointType

from cmbrl.errors import InputError, TrainingError
from cmbrl.flows import servers
from cmbrl.flows.options import params_from
from cmbrl.flows.prefect import PrefectWatcher, RunOnce, pointed_at
from cmbrl.flows.sharing import message_of
from cmbrl.flows.sweep.plan import Sweep, plan
from cmbrl.flows.sweep.running import run_sweep
from cmbrl.params.parse import flatten, override
from cmbrl.params.schema import Params

PATHS = "CMBRL_SERVED_PATHS"
"""The variable that hands the command's paths to each run's process, so that Prefect gets none."""


def sweep(args: argparse.Namespace) -> int:
    params, methods = params_from(args), args.methods.split(",")
    where, selection = (args.workers, args.scheduler), (args.select, args.select_on)
    asked = Sweep(params, args.out, methods, args.seeds, args.grid, *where, *selection)
    if args.serve:
        serve(asked)
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return 1 if run_sweep(asked).failed else 0


def _sweep_of(
    grid: list[str], params: dict[str, Any], out: str | None = None, **rest: Any
) -> Sweep:
    paths = json.loads(os.environ[PATHS])
    merged = override(override(Params(), paths["params"]), params)
    return Sweep(merged, Path(out or paths["out"]), grid=[*grid, *paths["grid"]], **rest)


def _run_name() -> str:
    return _sweep_of(**flow_run.parameters).name


@flow(name="served sweep", flow_run_name=_run_name, persist_result=False)
def served_sweep(
    methods: list[str],
    seeds: int,
    grid: list[str],
    params: dict[str, Any],
    out: str | None = None,
    workers: int = 1,
    scheduler: str | None = None,
    select: str | None = None,
    select_on: str = "validation",
) -> State:
    """Leave each domain out in turn.

    Args:
        methods: Such as cmbrl and erm.
        seeds: How many.
        grid: Each as KEY=A,B, or METHOD:KEY=A,B for one method.
        params: Values for keys of params.yaml, such as latent.steps.
        out: Another folder than the command's. Cells that are finished there are not run again.
        workers: Local processes.
        scheduler: The address of a Dask cluster.
        select: The metric that chooses among the grid, such as auroc.
        select_on: validation, or domains to leave training domains out.
    """
    given = dict(locals())

    def work() -> None:
        if failed := run_sweep(_sweep_of(**given), PrefectWatcher()).failed:
            raise TrainingError(f"{failed} cells failed. results.csv says why.")

    state = (attempt := RunOnce(work)).final_state()
    try:
        attempt.result()
    except Exception as error:
        print(f"error: {message_of(error)}", file=sys.stderr)
    return state


def serve(sweep: Sweep) -> None:
    plan(sweep)
    servers.check_configured_servers()
    if (url := servers.running_prefect()) is None:
        raise InputError(
            "--serve needs a Prefect server. Start `cmbrl ui`, or set PREFECT_API_URL."
        )
    defaults = flatten(Params())
    params = {key: value for key, value in flatten(sweep.params).items() if value != defaults[key]}
    paths: dict[str, Any] = {
        "out": str(sweep.out),
        "params": {key: value for key, value in params.items() if _has_path(value)},
        "grid": list(filter(_has_path, sweep.grid)),
    }
    os.environ[PATHS] = json.dumps(paths)
    parameters = vars(sweep) | {
        "out": None,
        "params": {key: value for key, value in params.items() if key not in paths["params"]},
        "grid": [text for text in sweep.grid if text not in paths["grid"]],
    }
    name = sweep.out.resolve().name.translate(str.maketrans("/%&><", "-----"))
    try:
        with pointed_at(url):
            served_sweep.serve(
                name, parameters=parameters, limit=1, entrypoint_type=EntrypointType.MODULE_PATH
            )
    except DeploymentApplyError as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"Prefect refused the deployment: {reason}") from None


def _has_path(value: object) -> bool:
    return "/" in str(value) or "\\" in str(value)
