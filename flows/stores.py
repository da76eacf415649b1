"""Create the local Prefect and MLflow databases, each whole or not at all.

Their migrations crash if two processes run them, and cannot resume after a kill.
"""

import json
import os
import shutil
import sqlite3
import subprocess
from collections.abc import Callable
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from urllib.parse import unquote, urlsplit

from filelock import FileLock

from cmbrl.errors import InputError
from cmbrl.flows.environment import created_home, home, prefect_home
from cmbrl.flows.garbage import module_command
from cmbrl.storage.files import cache_folder, staged_folder, write_json

_ADDRESSES = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def create_prefect_store() -> None:
    """Prefect's migrations take many seconds, so the cache keeps an empty database to copy."""
    empty = cache_folder() / f"prefect-{version('prefect')}" / "prefect.db"

    def migrate(database: Path) -> None:
        command = module_command("prefect", "server", "database", "upgrade", "--yes")
        url = f"sqlite+aiosqlite:///{database}"
        env = os.environ | {
            "PREFECT_HOME": str(prefect_home()),
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": url,
        }
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            lines = done.stderr.strip().splitlines() or [""]
            cause = next((line for line in reversed(lines) if "Error" in line), lines[-1])
            raise InputError(f"Cannot create {empty}: {cause.strip()[:300]}")
        with closing(sqlite3.connect(database)) as store:  # So that it is one file.
            store.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def copy(database: Path) -> None:
        _create(empty, migrate)
        shutil.copy(empty, database)

    created_home()
    _create(prefect_home() / "prefect.db", copy)


def create_mlflow_store() -> None:
    def migrate(database: Path) -> None:
        from mlflow import MlflowClient

        MlflowClient(f"sqlite:///{database}").search_experiments()

    _create(created_home() / "mlflow.db", migrate)
    follow_move()


def _create(database: Path, write: Callable[[Path], None]) -> None:
    with FileLock(f"{database}.lock"):
        if not database.exists():
            with staged_folder(database.parent) as new:
                write(new / database.name)


def follow_move() -> list[Path]:
    """Point the MLflow store at its own folder if that has moved, and list where it has been.

    MLflow stores the absolute address of every artifact, and its API cannot change one.
    """
    database, history = home() / "mlflow.db", home() / "former-places.json"
    if not database.exists():
        return []
    with FileLock(f"{database}.lock"), closing(sqlite3.connect(database, timeout=60)) as store:
        places = json.loads(history.read_bytes())["places"] if history.exists() else []
        query = (
            "SELECT artifact_location FROM experiments WHERE artifact_location "
            "LIKE 'file:%/artifacts/runs' ORDER BY experiment_id LIMIT 1"
        )
        for (location,) in store.execute(query).fetchall():
            old = location.removesuffix("artifacts/runs")
            if (former := Path(unquote(urlsplit(old).path))) != home():
                places.append(str(former))
                write_json(history, {"places": places})
                with store:
                    for table, column in _ADDRESSES:
                        store.execute(
                            f"UPDATE {table} SET {column} = :new || "
                            f"substr({column}, length(:old) + 1) "
                            f"WHERE substr({column}, 1, length(:old)) = :old",
                            {"old": old, "new": f"{home().as_uri()}/"},
                        )
    return [Path(place) for place in places]
