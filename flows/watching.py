"""What a command shows in Prefect: its steps, and links to MLflow.

Prefect takes seconds to import and is often not needed, so this module does not import it.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from cmbrl.flows import servers
from cmbrl.flows.environment import created_home
from cmbrl.params.schema import Params
from cmbrl.storage.files import staged_folder, write_json
from cmbrl.utils.progress import map_in_threads

T = TypeVar("T")
LINK_KEY, OWN_SERVER = "mlflow-run", "On a server of your own"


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


def link_artifact(what: str, link: str) -> dict[str, Any]:
    """Describe a link to MLflow. `cmbrl ui` moves those without a note to its own port."""
    tracking = os.environ.get("MLFLOW_TRACKING_URI", "")
    own = tracking.startswith("http") and tracking.rstrip("/") != servers.ui_address("mlflow")
    note = OWN_SERVER if own or os.environ.get("CMBRL_MLFLOW_UI") else None
    return {"markdown": f"[This {what} in MLflow]({link})", "note": note}


def _waiting() -> Path:
    """Holds the flow run of this working copy's latest tests, which `dvc exp run` may be one of."""
    return created_home() / "links" / hashlib.sha256(bytes(Path.cwd())).hexdigest()[:12]


def await_link(flow_run: str) -> None:
    """Note a flow run of a temporary server. Its MLflow run comes stages later."""
    _waiting().parent.mkdir(exist_ok=True)
    _waiting().write_text(flow_run)


def forget_waiting() -> None:
    """New tests begin, so a flow run that still waits will get no MLflow run."""
    _waiting().unlink(missing_ok=True)


def keep_link(link: str) -> None:
    """Store the link for that flow run, until `cmbrl ui` has a server to give it to."""
    if (waiting := _waiting()).exists():
        with staged_folder(waiting.parent) as new:
            write_json(new / f"{waiting.read_text()}.json", link_artifact("run", link))
        waiting.unlink()


def kept_links() -> Iterator[tuple[Path, str, dict[str, Any]]]:
    """Yield each stored link's file, flow run and artifact."""
    for file in created_home().glob("links/*.json"):
        yield file, file.stem, json.loads(file.read_bytes())
