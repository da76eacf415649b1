"""Run work with or without Prefect, which takes seconds to import and is often not needed."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from cmbrl.params.schema import Params
from cmbrl.utils.progress import map_in_threads

T = TypeVar("T")


class Watcher:
    """Runs the steps of a flow, and tells nobody. `PrefectWatcher` makes tasks of them."""

    run_id: str | None = None

    def step(self, name: str, work: Callable[[], T]) -> T:
        return work()

    def map(self, test: Callable[[int], T], latents: Sequence[int]) -> list[T]:
        return map_in_threads(test, latents, "Phase II: fast search", "test")

    def log(self, line: str) -> None:
        """Add a line to this flow run's log."""

    def publish(self, key: str, markdown: str) -> None:
        """Attach an artifact to this flow run."""

    def link(self, what: str, address: str, flow_run: str | None = None) -> None:
        """Attach a link to MLflow to this flow run, or to that one."""


def as_flow(
    url: str | None,
    name: str,
    label: str,
    work: Callable[[Watcher], T],
    threads: int = 1,
    cancellable: bool = False,
) -> T:
    """Run `work` exactly once: as a run of the flow `name` if that server answers, or unwatched."""
    if url is None:
        return work(Watcher())
    from cmbrl.flows.prefect import run_as_flow

    return run_as_flow(url, name, label, work, threads, cancellable)


def run_name(params: Params, *domains: str) -> str:
    unseen = " and ".join(domains or params.data.test_domains)
    name = f"{params.method} on {Path(params.data.source).name}, seed {params.seed}"
    return f"{unseen}: {name}" if unseen else name
