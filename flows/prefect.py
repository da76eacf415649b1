"""Flows, tasks, cancelling and artifacts in Prefect.

Prefect only watches. A flow or task returns its final state, while its result or error stays in
this process. So a server that goes down loses nothing, and gets no message that is withheld.
"""

import json
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar
from uuid import UUID

from prefect import Flow, flow, get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.client.schemas.sorting import ArtifactSort
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.exceptions import Abort, TerminationSignal
from prefect.flow_engine import run_flow
from prefect.runtime import flow_run
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Cancelled, Completed, Failed, Pending
from prefect.task_runners import ThreadPoolTaskRunner

from cmbrl.flows.environment import HOST, LINK_KEY, OWN_SERVER, home
from cmbrl.flows.sharing import reading_data, shared_message_of
from cmbrl.steps.job import Job
from cmbrl.utils.progress import progress

T = TypeVar("T")
LOCAL_SERVER = re.compile(rf"http://{re.escape(HOST)}:\d+(?=/#/experiments/)")
STOPPED = "It was stopped. The same command resumes a sweep."
NO_RETRY = "This sweep was started at the command line. Run that command again to resume it."
POLL_SECONDS, REPEAT_SECONDS, RECORDING_SECONDS = 2, 10, 2
CANCELLED = ("CANCELLING", "CANCELLED")
UNFINISHED = ("SCHEDULED", "PENDING", "RUNNING", "CANCELLING", "CRASHED")


class RunOnce(Generic[T]):
    """Work that runs once, whether or not Prefect gets to start it."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.work, self.outcome = work, Future[T]()
        self.flow_run: str | None = None
        """Its id, if Prefect has started the work as a flow."""

    def final_state(self) -> State:
        """Do the work, keep its outcome, and say how it ended."""
        try:
            self.outcome.set_result(self.work())
        except Exception as error:
            self.outcome.set_exception(error)
            return Failed(message=shared_message_of(error))
        except BaseException as interrupt:
            self.outcome.set_exception(interrupt)
            return Cancelled(message=STOPPED)
        return Completed()

    def result(self) -> T:
        """Return the result or raise the error. Work that was never started is done now."""
        return self.outcome.result() if self.outcome.done() else self.work()


_flow_work: ContextVar[RunOnce[Any]] = ContextVar("cmbrl_flow_work")
"""Prefect pickles a flow and its parameters for Dask's workers, so neither can hold the work."""


def current_flow_run() -> str | None:
    """Give the id of the innermost `run_as_flow`, unless that runs unwatched."""
    work = _flow_work.get(None)
    return work.flow_run if work else None


def _flow_function() -> State:
    work = _flow_work.get()
    work.flow_run = flow_run.id
    return work.final_state()


@task(task_run_name="{name}", cache_policy=NO_CACHE, persist_result=False)
def _task(name: str, work: RunOnce[Any]) -> State:
    return work.final_state()


def run_step(job: Job, step: str) -> None:
    """Run one of a job's steps. Within a flow it is a task, and so is each latent's test."""
    if in_flow := current_flow_run():
        job = replace(job, map=map_as_tasks)
    run = reading_data()(job.run) if step == "prepare" else job.run
    work = RunOnce(partial(run, step))
    if in_flow:
        _task.with_options(name=step)(step, work, return_state=True)
    work.result()


def map_as_tasks(test: Callable[[int], T], latents: Sequence[int]) -> list[T]:
    """Run the latents' tests side by side in the current flow, or in turn without one."""
    tests = [RunOnce(partial(test, latent)) for latent in latents]
    if current_flow_run():
        names = [f"test-latent-{latent}" for latent in latents]
        futures = _task.with_options(name="test-latent").map(names, tests)
        for future in progress(futures, "Phase II: fast search", "test"):
            future.wait()
    return [own.result() for own in tests]


def pointed_at(url: str) -> AbstractContextManager[object]:
    """Use that server within the block. Copying Prefect's settings is slow, so a flow's stay."""
    is_set = PREFECT_API_URL.value() == url
    return nullcontext() if is_set else temporary_settings({PREFECT_API_URL: url})


@contextmanager
def client_of(url: str) -> Iterator[SyncPrefectClient]:
    with pointed_at(url), get_client(sync_client=True) as client:
        yield client


def is_up(url: str) -> bool:
    """Ask Prefect's own client, which has the key and the certificates of the user's profile."""
    with suppress(Exception), client_of(url) as client:
        return client.api_healthcheck() is None
    return False


def run_as_flow(
    url: str | None,
    name: str,
    label: str,
    work: RunOnce[T],
    threads: int = 1,
    cancellable: bool = False,
) -> T:
    """Do the work as the run `label` of the flow `name`, or unwatched if no server starts one."""
    named_flow = flow(
        _flow_function,
        name=name,
        flow_run_name=lambda: label,  # A string would be read as a template.
        task_runner=ThreadPoolTaskRunner(threads),  # type: ignore[call-overload]
        persist_result=False,
    )
    token = _flow_work.set(work)
    try:
        if url and is_up(url):
            with pointed_at(url):
                run = _deployment_run(url, named_flow, label) if cancellable else None
                run_flow(named_flow, run, return_type="state")
    except Abort:
        pass  # The run was cancelled in the UI, and keeps that state.
    except Exception as error:
        print(f"warning: Prefect has no full record of {label}: {error!r}", file=sys.stderr)
    try:
        return work.result()
    except TerminationSignal as termination:
        signal.raise_signal(termination.signal)  # Prefect took it from the usual handler.
        raise
    finally:
        _flow_work.reset(token)


def _deployment_run(url: str, sweep: Flow[..., Any], label: str) -> FlowRun:
    """Create a run that belongs to a deployment, since no other has a Cancel button in the UI.

    It then has a Retry button too. No worker would take up a run that this schedules, so an
    automation cancels it, with a message that says what to do.
    """
    about = "Runs that were started at the command line. To start one from here, use `--serve`."
    with client_of(url) as client:
        deployment = client.create_deployment(
            client.create_flow(sweep), "command line", description=about, paused=True
        )
        name = f"Cancel the runs that no worker takes up, of deployment {deployment}"
        trigger = EventTrigger(
            expect={"prefect.flow-run.AwaitingRetry", "prefect.flow-run.Scheduled"},
            match_related={"prefect.resource.id": f"prefect.deployment.{deployment}"},
            for_each={"prefect.resource.id"},
        )
        action = ChangeFlowRunState(
            name="Cancelled", state=StateType.CANCELLED, message=NO_RETRY, force=True
        )
        with suppress(Exception):  # A plan of Prefect Cloud may allow no more of them.
            if not client.read_automations_by_name(name):
                client.create_automation(
                    AutomationCore(name=name, trigger=trigger, actions=[action])
                )
        return client.create_flow_run_from_deployment(deployment, state=Pending(), name=label)


def _subflows(client: SyncPrefectClient, parent: str, states: Sequence[str]) -> list[FlowRun]:
    wanted = {"parent_flow_run_id": {"any_": [parent]}, "state": {"type": {"any_": states}}}
    return client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(wanted))


@contextmanager
def stopping_on_cancel(url: str, sweep: str, served: bool) -> Iterator[None]:
    """Interrupt the main thread, as Ctrl-C does, once the sweep or one of its cells is cancelled.

    Prefect itself stops only a run that it started, which is a served sweep.
    """
    done = threading.Event()

    def is_cancelled() -> bool:
        with suppress(Exception), client_of(url) as client:  # The server may be down for a while.
            if client.read_flow_run(UUID(sweep)).state_type in CANCELLED:
                return not served
            return bool(_subflows(client, sweep, CANCELLED))
        return False

    def watch() -> None:
        while not done.wait(POLL_SECONDS):
            if is_cancelled() and not done.is_set():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
                done.wait(REPEAT_SECONDS)  # Python drops an exception that a finaliser raises.

    # A job in a shell's background ignores SIGINT, so another signal stands for it.
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        signal.signal(signal.SIGUSR1, before)


def cancel_unfinished(url: str, sweep: str) -> None:
    """Cancel the cells and tasks of a stopped sweep, which a stopped worker leaves running."""
    with suppress(Exception), client_of(url) as client:
        runs = [UUID(sweep), *(run.id for run in _subflows(client, sweep, UNFINISHED))]
        for run in runs:
            client.set_flow_run_state(run, Cancelled(message=STOPPED), force=True)
        time.sleep(RECORDING_SECONDS)  # The server records tasks in batches.
        runs += [run.id for run in _subflows(client, sweep, CANCELLED)]
        wanted = {"flow_run_id": {"any_": runs}, "state": {"type": {"any_": UNFINISHED}}}
        for own in client.read_task_runs(task_run_filter=TaskRunFilter.model_validate(wanted)):
            client.set_task_run_state(own.id, Cancelled(message=STOPPED), force=True)


def publish(url: str, run: str, key: str, markdown: str, note: str | None = None) -> bool:
    """Attach an artifact to a flow run, even a finished one, and say whether the server took it."""
    artifact = ArtifactCreate(
        key=key, type="markdown", data=markdown, flow_run_id=UUID(run), description=note
    )
    with suppress(Exception), client_of(url) as client:
        return bool(client.create_artifact(artifact))
    return False


def update_links(prefect: str, mlflow: str) -> None:
    """Publish the links that waited for a server, and point the local ones at MLflow's address."""
    for file in home().glob("links/*.json"):
        if publish(prefect, file.stem, **json.loads(file.read_bytes())):
            file.unlink()
    wanted, offset = ArtifactFilter.model_validate({"key": {"any_": [LINK_KEY]}}), 0
    with client_of(prefect) as client:
        while page := client.read_artifacts(
            artifact_filter=wanted, sort=ArtifactSort.ID_DESC, offset=offset
        ):
            offset += len(page)
            for link in page:
                text = LOCAL_SERVER.sub(mlflow, str(link.data))
                if text != link.data and link.description != OWN_SERVER:
                    client.update_artifact(link.id, ArtifactUpdate(data=text))
