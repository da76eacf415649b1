"""Read what a command left in Prefect, in MLflow and in a sweep's folder."""

import httpx2
import mlflow
import pandas as pd

from cmbrl.flows.servers import local_mlflow_uri


def prefect_items(url, kind, **filters):
    reply = httpx2.post(f"{url}/{kind}/filter", json=filters, trust_env=False, timeout=60)
    return reply.raise_for_status().json()


def mlflow_client(uri=None):
    return mlflow.MlflowClient(uri or local_mlflow_uri())


def children(client, parent):
    query = f"tags.mlflow.parentRunId = '{parent}'"
    return client.search_runs([client.get_run(parent).info.experiment_id], query)


def results(out):
    """results.csv without what differs between two runs of one sweep."""
    return pd.read_csv(out / "results.csv").drop(columns=["seconds", "mlflow_run_id"])


def finished_cells(out):
    """Each with the time it was written, which changes if it is run again."""
    return {file.parent.name: file.stat().st_mtime_ns for file in out.glob("cells/*/cell.json")}
