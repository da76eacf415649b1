"""Links from Prefect to MLflow. Those to the local store follow its server from port to port."""

import hashlib
import json
import os
import re
from itertools import count
from pathlib import Path

from cmbrl.flows import servers
from cmbrl.flows.environment import created_home
from cmbrl.flows.watching import Watcher, prefect_client, publish
from cmbrl.storage.files import staged_folder, write_json

KEY, OWN_SERVER = "mlflow-run", "On a server of your own"
PAGE = 200
_LOCAL = re.compile(rf"http://{re.escape(servers.HOST)}:\d+(?=/#/experiments/)")


def _artifact(what: str, link: str) -> tuple[str, str | None]:
    tracking = os.environ.get("MLFLOW_TRACKING_URI", "")
    own = tracking.startswith("http") and tracking.rstrip("/") != servers.ui_address("mlflow")
    note = OWN_SERVER if own or os.environ.get("CMBRL_MLFLOW_UI") else None
    return f"[This {what} in MLflow]({link})", note


def publish_link(watcher: Watcher, what: str, link: str, flow_run: str | None = None) -> None:
    markdown, note = _artifact(what, link)
    watcher.publish(KEY, markdown, flow_run, note)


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
        markdown, note = _artifact("run", link)
        with staged_folder(waiting.parent) as new:
            write_json(new / f"{waiting.read_text()}.json", {"markdown": markdown, "note": note})
        waiting.unlink()


def publish_kept_links(prefect: str) -> None:
    for file in created_home().glob("links/*.json"):
        if publish(prefect, KEY, flow_run=file.stem, **json.loads(file.read_bytes())):
            file.unlink()


def point_links_at(prefect: str, mlflow: str) -> None:
    """Give every link to the local store the address that its server has now."""
    from prefect.client.schemas.actions import ArtifactUpdate
    from prefect.client.schemas.filters import ArtifactFilter
    from prefect.client.schemas.sorting import ArtifactSort

    wanted = ArtifactFilter.model_validate({"key": {"any_": [KEY]}})
    with prefect_client(prefect) as client:
        for offset in count(0, PAGE):
            links = client.read_artifacts(
                artifact_filter=wanted, sort=ArtifactSort.ID_DESC, limit=PAGE, offset=offset
            )
            for link in links:
                text = _LOCAL.sub(mlflow, str(link.data))
                if text != link.data and link.description != OWN_SERVER:
                    client.update_artifact(link.id, ArtifactUpdate(data=text))
            if len(links) < PAGE:
                return
