"""Show work in Prefect. Prefect only watches: if its server goes away, the work goes on."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar
from uuid import UUID

from tenacity import Retrying, retry_if_result, stop_after_attempt

from cmbrl.errors import InputError
from cmbrl.flows import servers
from cmbrl.flows.withholding import withholding
from cmbrl.params.schema import Params
from cmbrl.utils.progress import map_in_threads, progress

T = TypeVar("T")
STARTS = 4
"""Tries to start a flow or a deployment. On SQLite, a server refuses either during another write,
and the client's own retries are kept few so that a server that is down holds nothing up."""


class Watcher:
    """Runs the steps of a flow, and tells nobody."""

    run_id: str | None = None

    def step(self, name: str, work: Callable[[], T]) -> T:
        return work()

    def map(self, test: Callable[[int], T], latents: Sequence[int]) -> list[T]:
        return map_in_threads(test, latents, "Phase II: fast search", "test")

    def publish(
        self, key: str, markdown: str, flow_run: str | None = None, note: str | None = None
    ) -> None:
        """Attach an artifact to this flow run, or to that one."""

    def log(self, line: str) -> None:
        """Add a line to this flow run's log."""


class PrefectWatcher(Watcher):
    """Makes each step a task, and each latent's test a task that runs beside the others."""

    def __init__(self) -> None:
        from prefect import get_run_logger
        from prefect.runtime import flow_run
        from prefect.settings import PREFECT_API_URL

        self.run_id, self.url, self.logger = flow_run.id, PREFECT_API_URL.value(), get_run_logger()

    def log(self, line: str) -> None:
        self.logger.info("%s", line)

    def step(self, name: str, work: Callable[[], T]) -> T:
        errors: list[BaseException] = []
        try:
            return named_task(lambda: withholding(work, errors), name, name)()
        except InputError:
            raise errors[0] from None

    def map(self, test: Callable[[int], T], latents: Sequence[int]) -> list[T]:
        task = named_task(
            lambda latent: test(latent), "test-latent", name_by="test-latent-{latent}"
        )
        futures = task.map(list(latents))
        return [future.result() for future in progress(futures, "Phase II: fast search", "test")]

    def publish(
        self, key: str, markdown: str, flow_run: str | None = None, note: str | None = None
    ) -> None:
        publish(self.url, key, markdown, flow_run or str(self.run_id), note)


def publish(url: str, key: str, markdown: str, flow_run: str, note: str | None) -> bool:
    """Attach an artifact to a flow run, and say whether the server took it."""
    from prefect.client.schemas.actions import ArtifactCreate

    artifact = ArtifactCreate(
        key=key, type="markdown", data=markdown, flow_run_id=UUID(flow_run), description=note
    )
    with suppress(Exception), prefect_client(url) as client:
        return bool(client.create_artifact(artifact))
    return False


@lru_cache(maxsize=1)
def _send_events_to(_url: str) -> None:
    """Prefect's sender of tasks stays with its first server, so end it when the address changes.

    It delivers what it holds in the background, and the next event starts a new one.
    """
    from prefect.events.worker import EventsWorker

    EventsWorker.drain_all(timeout=0)


def _pointed_at(url: str) -> AbstractContextManager[object]:
    from prefect.settings import PREFECT_API_URL, temporary_settings

    _send_events_to(url)
    # Copying Prefect's settings is slow, and within a flow they are right already.
    pointed = PREFECT_API_URL.value() == url
    return nullcontext() if pointed else temporary_settings({PREFECT_API_URL: url})


@contextmanager
def prefect_client(url: str) -> Iterator[Any]:
    """The address stays set meanwhile, or Prefect would start a server for the client's events."""
    from prefect import get_client

    with _pointed_at(url), get_client(sync_client=True) as client:
        yield client


def named_task(function: Callable[..., T], name: str, label: str = "", name_by: str = "") -> Any:
    """Its runs are named `label` to the letter, or by the template `name_by`."""
    from prefect import Task
    from prefect.cache_policies import NO_CACHE

    template = name_by or label.replace("{", "{{").replace("}", "}}")
    return Task(
        function, name=name, task_run_name=template, cache_policy=NO_CACHE, persist_result=False
    )


def run_name(params: Params, *domains: str) -> str:
    unseen = " and ".join(domains or params.data.test_domains)
    name = f"{params.method} on {Path(params.data.source).name}, seed {params.seed}"
    return f"{unseen}: {name}" if unseen else name


_body: ContextVar[Callable[[], None]] = ContextVar("cmbrl_flow_body")


def _run_body() -> None:
    # A flow travels to Dask's workers with its tasks, so its function cannot be a closure.
    _body.get()()


def as_flow(
    url: str | None,
    name: str,
    label: str,
    work: Callable[[Watcher], T],
    threads: int = 1,
    cancellable: bool = False,
) -> T:
    """Run `work` exactly once, as a flow if that server answers."""

    def attempt() -> list[T] | None:
        is_up = url and servers.answers(url, **servers.prefect_tls())
        return _try_flow(url, name, label, work, threads, cancellable) if url and is_up else None

    refused = retry_if_result(lambda results: results == [])
    tries = Retrying(
        stop=stop_after_attempt(STARTS), retry=refused, retry_error_callback=lambda _: None
    )
    return results[0] if (results := tries(attempt)) else work(Watcher())


def _deployed_run(url: str, flow: Any, label: str) -> Any:
    """Prefect's UI has a Cancel button only for a deployment's run. This one starts none itself."""
    from prefect.states import Pending

    about = "Runs that were started at the command line. To start one from here, use `--serve`."
    with prefect_client(url) as client:
        owner = client.create_flow(flow)
        deployment = client.create_deployment(owner, "command line", description=about, paused=True)
        return client.create_flow_run_from_deployment(deployment, state=Pending(), name=label)


def _try_flow(
    url: str, name: str, label: str, work: Callable[[Watcher], T], threads: int, cancellable: bool
) -> list[T]:
    """The work's result, or nothing if Prefect did not begin it."""
    from prefect import Flow
    from prefect.flow_engine import run_flow
    from prefect.task_runners import ThreadPoolTaskRunner

    results: list[T] = []
    errors: list[BaseException] = []

    def body() -> None:
        results.append(withholding(lambda: work(PrefectWatcher()), errors))

    token, created = _body.set(body), None
    flow: Any = Flow(
        _run_body,
        name=name,
        flow_run_name=lambda: label,  # A string would be read as a template.
        task_runner=ThreadPoolTaskRunner(threads),
        persist_result=False,
        validate_parameters=False,
    )
    try:
        with _pointed_at(url):
            run_flow(flow, created := _deployed_run(url, flow, label)) if cancellable else flow()
    except Exception as error:
        if created and not (results or errors):  # It would be Pending for ever.
            with suppress(Exception), prefect_client(url) as client:
                client.delete_flow_run(created.id)
        if not errors:
            fault = "lost track of" if results else "refused a try to start"
            print(f"warning: Prefect {fault} {label}: {error!r}", file=sys.stderr)
    finally:
        _body.reset(token)
    if errors:
        raise errors[0]
    return results
