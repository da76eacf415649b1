"""Read what a command left in Prefect, in MLflow and in a sweep's folder."""

import sqlite3
from contextlib import closing
from pathlib import Path

import mlflow
import pandas as pd
import requests
from requests.adapters import HTTPAdapter, Retry

from cmbrl.flows.environment import local_mlflow_uri


def prefect_post(url, path, body):
    """Prefect answers 503 while its database is busy, and its own clients then ask again."""
    retry = Retry(status=8, status_forcelist=[503], allowed_methods=None, backoff_factor=0.25)
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", HTTPAdapter(max_retries=retry))
        reply = session.post(f"{url}/{path}", json=body, timeout=60)
    reply.raise_for_status()
    return reply.json()


def prefect_items(url, kind, **filters):
    return prefect_post(url, f"{kind}/filter", filters)


def recorded_tasks(prefect_home):
    """The names of the completed tasks that a temporary server has left in its store."""
    with closing(sqlite3.connect(prefect_home / "prefect.db")) as store:
        rows = store.execute("SELECT name FROM task_run WHERE state_type = 'COMPLETED'")
        return {name for (name,) in rows}


def deliver_events():
    """A command's process does this as it exits, and a test's outlives the server."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=10)
    APILogWorker.drain_all(timeout=10)


def mlflow_client(uri=None):
    return mlflow.MlflowClient(uri or local_mlflow_uri())


def children(client, parent):
    query = f"tags.mlflow.parentRunId = '{parent}'"
    return client.search_runs([client.get_run(parent).info.experiment_id], query)


def everything_logged(run_id):
    """The parameters, tags and files of a run in the local store, and of all runs below it."""
    run = (client := mlflow_client()).get_run(run_id)
    files = Path(run.info.artifact_uri.removeprefix("file://")).rglob("*")
    parts = [
        str(run.data.to_dictionary()).encode(),
        *(file.read_bytes() for file in files if file.is_file()),
    ]
    below = [everything_logged(child.info.run_id) for child in children(client, run_id)]
    return b"".join([*parts, *below])


def results(out):
    """results.csv without what differs between two runs of one sweep."""
    return pd.read_csv(out / "results.csv").drop(columns=["seconds", "mlflow_run_id"])


def finished_cells(out):
    """Each with the time it was written, which changes if it is run again."""
    return {file.parent.name: file.stat().st_mtime_ns for file in out.glob("cells/*/cell.json")}
