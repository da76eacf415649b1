"""`cmbrl sweep`: run the missing cells now or, with `--serve`, when Prefect asks for it."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from prefect import flow, get_run_logger
from prefect.client.schemas.objects import State
from prefect.deployments.runner import DeploymentApplyError
from prefect.runtime import flow_run
from prefect.types.entrypoint import EntrypointType

from cmbrl.errors import InputError, TrainingError
from cmbrl.flows import prefect, servers
from cmbrl.flows.environment import link_artifact
from cmbrl.flows.options import params_from
from cmbrl.flows.sharing import TOO_FEW, message_of
from cmbrl.flows.sweep.cell import Cell, compute
from cmbrl.flows.sweep.executors import Ending, dask_client, endings
from cmbrl.flows.sweep.plan import FILES, Sweep, plan
from cmbrl.flows.sweep.rendering import as_markdown, as_text
from cmbrl.flows.sweep.tracking import Progress
from cmbrl.flows.tracking import status_after
from cmbrl.params.parse import flatten, override
from cmbrl.params.schema import Params
from cmbrl.utils.runtime import resolve_device

PATHS = "CMBRL_SERVED_PATHS"
"""The variable that hands the command's paths to each run's process, so that Prefect gets none."""


class CellsFailed(TrainingError):
    """Fails the sweep's flow run."""

    def __init__(self, count: int) -> None:
        super().__init__(f"{count} cells failed. results.csv says why.")


def sweep(args: argparse.Namespace) -> int:
    params, methods = params_from(args), args.methods.split(",")
    where, selection = (args.workers, args.scheduler), (args.select, args.select_on)
    asked = Sweep(params, args.out, methods, args.seeds, args.grid, *where, *selection)
    if args.serve:
        serve(asked)
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return 1 if run_sweep(asked) else 0


def run_sweep(sweep: Sweep, served: str | None = None) -> int:
    """Return how many cells failed. `served` is the flow run that Prefect has started, if any."""
    sweep.output.check(*FILES)
    if sweep.scheduler is None:
        resolve_device(sweep.params.device)
    cells = plan(sweep)
    try:
        lock = FileLock(sweep.out / ".lock").acquire(timeout=0)
    except Timeout:
        message = f"Another sweep is running in {sweep.out}. Wait for it, or stop it."
        raise InputError(message) from None
    with lock, ThreadPoolExecutor(1) as meanwhile:
        with sweep.output.writing(keep_rest=True):
            pass  # The manifest alone marks the folder as a sweep's.
        if missing := _missing(cells, sweep.out):
            servers.check_configured_servers()
            _refuse_bad_data(missing, sweep)
            address = meanwhile.submit(servers.prefect_address)
        progress = Progress(sweep, cells)
        try:
            for cell in cells:
                if cell.folder.exists():
                    progress.add(cell, Ending())
            if missing:
                _run(missing, progress, address, served)
            progress.log_table()
        except BaseException as error:
            progress.end(status_after(error))
            raise
        summary = progress.ranking.summary
        progress.end("FAILED" if summary.failed else "FINISHED")
    print(f"\n{as_text(summary, progress.ranking.lines)}\n")
    print(f"Outputs in {sweep.out}: {', '.join(FILES)}")
    if progress.run:
        print(f"In MLflow, which `cmbrl ui` serves: {progress.run.link}")
    return summary.failed


def _missing(cells: Sequence[Cell], out: Path) -> list[Cell]:
    """List the cells that are still to run, and say how many they are."""
    planned = [*cells, *(inner for cell in cells for inner in cell.inner)]
    missing = [cell for cell in planned if not cell.folder.exists()]
    print(f"{len(planned)} cells, of which {len(missing)} are still to run.", flush=True)
    if others := len(list(out.glob("cells/*"))) - len(planned) + len(missing):
        print(f"{others} cells from other settings, data or code stay in cells/.", flush=True)
    return missing


def _refuse_bad_data(cells: Sequence[Cell], sweep: Sweep) -> None:
    """Data is bad if no cell can be prepared. This also extracts features, on all cores."""
    if sweep.scheduler is not None or any(cell.params.images.finetune_steps for cell in cells):
        return  # That is work for the workers' machines.
    errors = []
    for cell in {cell.stage_folder("prepare"): cell for cell in cells}.values():
        try:
            return compute(cell, prepare_only=True)
        except InputError as error:
            errors.append(error)
    if not any(sweep.out.glob("cells/*")):
        raise errors[0]


def _run(
    cells: Sequence[Cell], progress: Progress, address: Future[str], served: str | None
) -> None:
    """Run the cells within the sweep's flow run, once Prefect's server has that address."""

    def follow() -> None:
        run = served or work.flow_run
        with prefect.stopping_on_cancel(url, run, bool(served)) if run else nullcontext():
            _follow(endings(cells, client, run and url), len(cells), progress, url, run)

    sweep, work = progress.sweep, prefect.RunOnce(follow)
    try:
        with dask_client(sweep.workers, sweep.scheduler) as client, suppress(CellsFailed):
            url = address.result()
            if served:
                follow()
            else:
                prefect.run_as_flow(url, "cmbrl sweep", sweep.name, work, cancellable=True)
    except BaseException as error:
        if (run := served or work.flow_run) and not isinstance(error, Exception):
            prefect.cancel_unfinished(address.result(), run)
        raise


def _follow(
    ended: Iterable[tuple[Cell, Ending]], count: int, progress: Progress, url: str, run: str | None
) -> None:
    """Record each cell as it ends, and then the table. `run` is the sweep's flow run."""
    if run:
        get_run_logger().info("%s cells are to run.", count)
    if run and progress.run:
        prefect.publish(url, run, **link_artifact("sweep", progress.run.link))
    for number, (cell, ending) in enumerate(ended, start=1):
        if cell.folder.exists():  # Its worker may have died after the work was done.
            ending = Ending(flow_run=ending.flow_run)
        start = f"[{number}/{count}] {cell.name}: "
        print(start + _outcome(cell, ending.error), file=sys.stderr)
        shared = TOO_FEW if cell.scores_too_few_people() else _outcome(cell, ending.shared_error)
        if run:
            get_run_logger().info("%s", start + shared)
        if (link := progress.add(cell, ending)) and ending.flow_run:
            prefect.publish(url, ending.flow_run, **link_artifact("cell", link))
    summary = progress.ranking.summary
    if run:
        table = as_markdown(summary, progress.ranking.lines) if progress.is_shareable else TOO_FEW
        prefect.publish(url, run, "sweep-results", table)
    if summary.failed:
        raise CellsFailed(summary.failed)


def _outcome(cell: Cell, error: str) -> str:
    if error:
        return f"failed: {error}"
    result = cell.result()
    scores = {name: result["metrics"]["test"].get(name) for name in ("accuracy", "auroc", "r2")}
    found = [f"{name} {score:.3f}" for name, score in scores.items() if score is not None]
    return ", ".join([*found, f"{result['seconds']:.0f} s"])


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

    def run() -> None:
        try:
            if failed := run_sweep(_sweep_of(**given), flow_run.id):
                raise CellsFailed(failed)
        except Exception as error:
            print(f"error: {message_of(error)}", file=sys.stderr)
            raise

    return prefect.RunOnce(run).final_state()


def serve(sweep: Sweep) -> None:
    plan(sweep)
    servers.check_configured_servers()
    if (url := servers.running_prefect()) is None:
        raise InputError("--serve needs a Prefect server: start `cmbrl ui` or set PREFECT_API_URL.")
    defaults = flatten(Params())
    params = {key: value for key, value in flatten(sweep.params).items() if value != defaults[key]}
    paths = {key: params.pop(key) for key, value in list(params.items()) if _has_path(value)}
    local = {"out": str(sweep.out), "params": paths, "grid": list(filter(_has_path, sweep.grid))}
    os.environ[PATHS] = json.dumps(local)
    grid = [text for text in sweep.grid if not _has_path(text)]
    parameters = vars(sweep) | {"out": None, "params": params, "grid": grid}
    name = sweep.out.resolve().name.translate(str.maketrans("/%&><", "-----"))
    try:
        with prefect.pointed_at(url):
            served_sweep.serve(
                name, parameters=parameters, limit=1, entrypoint_type=EntrypointType.MODULE_PATH
            )
    except DeploymentApplyError as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"Prefect refused the deployment: {reason}") from None


def _has_path(value: object) -> bool:
    return "/" in str(value) or "\\" in str(value)
