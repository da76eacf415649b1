"""Links from Prefect to MLflow. Those to the local store follow its server from port to port."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cmbrl.flows import servers
from cmbrl.flows.environment import created_home
from cmbrl.flows.watching import Watcher
from cmbrl.storage.files import staged_folder, write_json

KEY, OWN_SERVER = "mlflow-run", "On a server of your own"
LOCAL_SERVER = re.compile(rf"http://{re.escape(servers.HOST)}:\d+(?=/#/experiments/)")


def artifact(what: str, link: str) -> dict[str, Any]:
    tracking = os.environ.get("MLFLOW_TRACKING_URI", "")
    own = tracking.startswith("http") and tracking.rstrip("/") != servers.ui_address("mlflow")
    note = OWN_SERVER if own or os.environ.get("CMBRL_MLFLOW_UI") else None
    return {"markdown": f"[This {what} in MLflow]({link})", "note": note}


def publish_link(watcher: Watcher, what: str, link: str, flow_run: str | None = None) -> None:
    watcher.link(what, link, flow_run)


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
            write_json(new / f"{waiting.read_text()}.json", artifact("run", link))
        waiting.unlink()


def kept_links() -> Iterator[tuple[Path, str, dict[str, Any]]]:
    """Yield each stored link's file, flow run and artifact."""
    for file in created_home().glob("links/*.json"):
        yield file, file.stem, json.loads(file.read_bytes())
