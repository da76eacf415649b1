"""A sweep as a Prefect deployment, which is started from the UI."""

import sys
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.deployments.runner import DeploymentApplyError
from prefect.runtime import flow_run
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.types.entrypoint import EntrypointType
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from cmbrl.errors import InputError, TrainingError
from cmbrl.flows import servers
from cmbrl.flows.interrupts import lost_interrupts_repeated
from cmbrl.flows.sweep.plan import Sweep, plan
from cmbrl.flows.sweep.running import run_sweep
from cmbrl.flows.watching import STARTS, PrefectWatcher
from cmbrl.flows.withholding import withholding
from cmbrl.params.parse import flatten, override
from cmbrl.params.schema import Params


def _sweep_of(out: str, params: dict[str, Any], **rest: Any) -> Sweep:
    return Sweep(override(Params(), params), Path(out), **rest)


def _run_name() -> str:
    return _sweep_of(**flow_run.parameters).name


@flow(name="served sweep", flow_run_name=_run_name, persist_result=False, log_prints=True)
def served_sweep(
    out: str,
    methods: list[str],
    seeds: int,
    grid: list[str],
    params: dict[str, Any],
    workers: int = 1,
    scheduler: str | None = None,
    select: str | None = None,
    select_on: str = "validation",
) -> None:
    """Leave each domain out in turn.

    Args:
        out: The sweep's folder. Cells that are finished there are not run again.
        methods: Such as cmbrl and erm.
        seeds: How many.
        grid: Each as KEY=A,B, or METHOD:KEY=A,B for one method.
        params: Values for keys of params.yaml, such as latent.steps.
        workers: Local processes.
        scheduler: The address of a Dask cluster.
        select: The metric that chooses among the grid, such as auroc.
        select_on: validation, or domains to leave training domains out.
    """
    rest = methods, seeds, grid, workers, scheduler, select, select_on
    sweep = Sweep(override(Params(), params), Path(out), *rest)
    errors: list[BaseException] = []
    try:
        with lost_interrupts_repeated():  # Prefect starts this process, and not the command line.
            failed = withholding(lambda: run_sweep(sweep, PrefectWatcher()), errors).failed
    except InputError:
        sys.stderr.write(f"error: {errors[0]}\n")  # What is printed goes to Prefect's log.
        raise
    if failed:
        raise TrainingError(f"{failed} cells failed. results.csv says why.")


def serve(sweep: Sweep) -> None:
    plan(sweep)
    servers.check_configured_servers()
    if (url := servers.running_prefect()) is None:
        raise InputError(
            "--serve needs a Prefect server. Start `cmbrl ui`, or set PREFECT_API_URL."
        )
    defaults = flatten(Params())
    params = {key: value for key, value in flatten(sweep.params).items() if value != defaults[key]}
    parameters = {**vars(sweep), "out": str(sweep.out), "params": params}
    name = sweep.out.resolve().name.translate(str.maketrans("/%&><", "-----"))
    refused = retry_if_exception_type(DeploymentApplyError)
    tries = Retrying(stop=stop_after_attempt(STARTS), retry=refused, reraise=True)
    options = {"parameters": parameters, "limit": 1, "entrypoint_type": EntrypointType.MODULE_PATH}
    try:
        with temporary_settings({PREFECT_API_URL: url}):
            tries(served_sweep.serve, name, **options)
    except DeploymentApplyError as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"Prefect refused the deployment {STARTS} times: {reason}") from None
