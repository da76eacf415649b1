"""The project's Prefect and MLflow stores, their settings, and their addresses.

The libraries' migrations crash if two processes run them, and cannot resume after a kill. So each
database is created under a lock, and appears whole or not at all.
"""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cmbrl.errors import InputError
from cmbrl.storage.files import cache_folder, staged_folder

HOST, UI_FILE = "127.0.0.1", "ui.json"
LINK_KEY, OWN_SERVER = "mlflow-run", "On a server of your own"
PYTHON_MODULE = (sys.executable, "-P", "-m")
"""Starts the command that runs a module, which no file in the working directory may shadow."""
DEFAULTS = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "ITERATIVE_DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    # Errors reach the user as messages, so the libraries need not print them as well.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_LOGGERS_PREFECT_TASK_RUNS_LEVEL": "CRITICAL",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # The clients' retries are the only ones. By default they last for minutes.
    "PREFECT_CLIENT_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
}
"""They are set before Prefect or MLflow is imported. What the user has set stands."""


def home() -> Path:
    """`dvc exp run --temp` works in a copy that it deletes, and names the project in DVC_ROOT."""
    root = Path(os.environ.get("DVC_ROOT", "."))
    return Path(os.environ.get("CMBRL_HOME", root / ".cmbrl")).resolve()


def created_home() -> Path:
    home().mkdir(parents=True, exist_ok=True)
    if not (ignore := home() / ".gitignore").exists():
        ignore.write_text("*\n")
    return home()


def prefect_home() -> Path:
    """The folder of the Prefect servers that cmbrl starts. Clients keep the user's profile."""
    return Path(os.environ.get("PREFECT_HOME", home() / "prefect")).expanduser()


def local_mlflow_uri() -> str:
    return f"sqlite:///{home() / 'mlflow.db'}"


def ui_address(name: str) -> str | None:
    """That of `prefect` or `mlflow`, if `cmbrl ui` is up for this project."""
    if not (home() / UI_FILE).exists():
        return None
    try:
        with FileLock(home() / "ui.lock", timeout=0):
            return None  # The file was left behind by a kill.
    except Timeout:
        return str(json.loads((home() / UI_FILE).read_bytes())[name])


def link_artifact(what: str, link: str) -> dict[str, Any]:
    """Describe Prefect's link to MLflow. `cmbrl ui` moves those without a note to its own port."""
    tracking = os.environ.get("MLFLOW_TRACKING_URI", "")
    own = tracking.startswith("http") and tracking.rstrip("/") != ui_address("mlflow")
    note = OWN_SERVER if own or os.environ.get("CMBRL_MLFLOW_UI") else None
    return {"key": LINK_KEY, "markdown": f"[This {what} in MLflow]({link})", "note": note}


def create_mlflow_store() -> None:
    def migrate(database: Path) -> None:
        from mlflow import MlflowClient

        MlflowClient(f"sqlite:///{database}").search_experiments()

    _create(created_home() / "mlflow.db", migrate)


def create_prefect_store() -> None:
    """Prefect's migrations take many seconds, so the cache keeps an empty database to copy."""
    empty = cache_folder() / f"prefect-{version('prefect')}" / "prefect.db"

    def migrate(database: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            command = [*PYTHON_MODULE, "prefect", "server", "database", "upgrade", "--yes"]
            url = f"sqlite+aiosqlite:///{scratch}/prefect.db"
            own = {"PREFECT_HOME": scratch, "PREFECT_SERVER_DATABASE_CONNECTION_URL": url}
            done = subprocess.run(command, env=os.environ | own, capture_output=True, text=True)
            if done.returncode:
                lines = done.stderr.strip().splitlines() or [""]
                cause = next((line for line in reversed(lines) if "Error" in line), lines[-1])
                raise InputError(f"Cannot create {empty}: {cause.strip()[:300]}")
            _copy_database(Path(scratch, "prefect.db"), database)

    def copy(database: Path) -> None:
        _create(empty, migrate)
        _copy_database(empty, database)

    created_home()
    _create(prefect_home() / "prefect.db", copy)


def _create(database: Path, write: Callable[[Path], None]) -> None:
    with FileLock(f"{database}.lock"):
        if not database.exists():
            with staged_folder(database.parent) as new:
                write(new / database.name)


def _copy_database(source: Path, target: Path) -> None:
    """A copy of the file alone would lack what is still in SQLite's write-ahead log."""
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)
