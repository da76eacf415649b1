"""Links from Prefect to MLflow. Those to the local store follow its server from port to port."""

import os
import re
from itertools import count

from cmbrl.flows import servers
from cmbrl.flows.watching import Watcher, prefect_client

KEY, OWN_SERVER = "mlflow-run", "On a server of your own"
PAGE = 200
_LOCAL = re.compile(rf"http://{re.escape(servers.HOST)}:\d+(?=/#/experiments/)")


def publish_link(watcher: Watcher, what: str, link: str, flow_run: str | None = None) -> None:
    tracking = os.environ.get("MLFLOW_TRACKING_URI", "")
    own = tracking.startswith("http") and tracking.rstrip("/") != servers.ui_address("mlflow")
    note = OWN_SERVER if own or os.environ.get("CMBRL_MLFLOW_UI") else None
    watcher.publish(KEY, f"[This {what} in MLflow]({link})", flow_run, note)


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
