"""Show work in Prefect. Prefect only watches: if its server goes away, the work goes on."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from cmbrl.flows import servers
from cmbrl.flows.environment import created_home
from cmbrl.params.schema import Params
from cmbrl.progress import progress

T = TypeVar("T")


class Watcher:
    """Runs the steps of a flow, and tells nobody."""

    run_id: str | None = None

    def step(self, name: str, work: Callable[[], T]) -> T:
        return work()

    def map(self, test: Callable[[int], T], latents: Sequence[int]) -> list[T]:
        return [test(latent) for latent in progress(latents, "Phase II: fast search", "test")]


class PrefectWatcher(Watcher):
    """Makes each step a task, and each latent's test a task that runs beside the others."""

    def __init__(self) -> None:
        from prefect.runtime import flow_run

        self.run_id = flow_run.id

    def step(self, name: str, work: Callable[[], T]) -> T:
        return _task(lambda: work(), name, name)()

    def map(self, test: Callable[[int], T], latents: Sequence[int]) -> list[T]:
        task = _task(lambda latent: test(latent), "test-latent", "test-latent-{latent}")
        futures = task.map(list(latents))
        return [future.result() for future in progress(futures, "Phase II: fast search", "test")]


def _task(function: Callable[..., T], name: str, label: str) -> Any:
    from prefect import Task
    from prefect.cache_policies import NO_CACHE

    return Task(
        function, name=name, task_run_name=label, cache_policy=NO_CACHE, persist_result=False
    )


def run_name(params: Params) -> str:
    return f"{params.method} on {Path(params.data.source).name}, seed {params.seed}"


def as_flow(
    url: str | None,
    name: str,
    label: str,
    work: Callable[[Watcher], T],
    runner: Any = 1,
) -> T:
    """Run `work` exactly once, as a flow if that server answers. `runner` is a number of threads
    for the flow's tasks, or a task runner."""
    if url is None or not servers.answers(url):
        return work(Watcher())
    from prefect import Flow
    from prefect.settings import PREFECT_API_URL, temporary_settings
    from prefect.task_runners import ThreadPoolTaskRunner

    results: list[T] = []
    errors: list[BaseException] = []

    def body() -> None:
        try:
            results.append(work(PrefectWatcher()))
        except BaseException as error:
            errors.append(error)
            raise

    flow: Any = Flow(
        body,
        name=name,
        flow_run_name=lambda: label,  # A string would be read as a template.
        task_runner=ThreadPoolTaskRunner(runner) if isinstance(runner, int) else runner,
        persist_result=False,
        validate_parameters=False,
    )
    try:
        with temporary_settings({PREFECT_API_URL: url}):
            flow()
    except Exception as error:
        if not errors:
            print(f"warning: Prefect lost track of {label}: {error!r}", file=sys.stderr)
    if errors:
        raise errors[0]
    return results[0] if results else work(Watcher())


@contextmanager
def prefect_address() -> Iterator[Callable[[], str]]:
    """A server that is up, or else a temporary one. That starts in the background, and calling
    what is yielded waits for it."""
    from filelock import FileLock

    if url := servers.running_prefect():
        yield lambda: url
        return
    with ExitStack() as stack:
        # Two processes that both create the database crash, so the first one holds the others up.
        with FileLock(created_home() / "prefect.lock"):
            created = Path(os.environ["PREFECT_HOME"], "created")
            server = stack.enter_context(servers.prefect_server(servers.free_port(), ui=False))
            if not created.exists():
                server.wait()
                created.touch()
        yield server.wait
        if "prefect" in sys.modules and servers.answers(server.url):
            _deliver_events()


def _deliver_events() -> None:
    """Tasks and logs are reported in the background, and must arrive before the server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=10)
    APILogWorker.drain_all(timeout=10)
