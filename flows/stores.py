"""Create the local Prefect and MLflow databases, each whole or not at all.

Their migrations take many seconds, crash if two processes run them, and cannot resume after a kill.
"""

import json
import os
import sqlite3
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from filelock import FileLock

from cmbrl.errors import InputError
from cmbrl.flows.environment import created_home, home
from cmbrl.flows.garbage import module_command
from cmbrl.storage.files import staged_folder, write_json

_MLFLOW = """
import sys
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
SqlAlchemyStore("sqlite:///mlflow.db", sys.argv[1])
"""
_ADDRESSES = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def create_prefect_store() -> None:
    database = Path(os.environ["PREFECT_HOME"], "prefect.db")
    _create(database, module_command("prefect", "server", "database", "upgrade", "--yes"))


def create_mlflow_store() -> None:
    artifacts = (created_home() / "artifacts").as_uri()
    _create(created_home() / "mlflow.db", [sys.executable, "-c", _MLFLOW, artifacts])
    follow_move()


def follow_move() -> list[Path]:
    """Point the MLflow store at its own folder if that has moved, and list where it has been.

    MLflow stores the absolute address of every artifact, and has no way to change one.
    """
    database, history = home() / "mlflow.db", home() / "former-places.json"
    if not database.exists():
        return []
    with FileLock(f"{database}.lock"), closing(sqlite3.connect(database, timeout=60)) as store:
        places = json.loads(history.read_bytes())["places"] if history.exists() else []
        query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
        old = store.execute(query).fetchone()[0].removesuffix("artifacts/0")
        former = Path(url2pathname(urlsplit(old).path))
        if old.startswith("file:") and old.endswith("/") and former != home():
            places.append(str(former))
            write_json(history, {"places": places})
            with store:
                for table, column in _ADDRESSES:
                    store.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column}, 1, length(:old)) = :old",
                        {"old": old, "new": f"{home().as_uri()}/"},
                    )
    return [Path(place) for place in places]


def _create(database: Path, command: list[str]) -> None:
    with FileLock(created_home() / f"{database.name}.lock"):
        if not database.exists():
            database.parent.mkdir(parents=True, exist_ok=True)
            with staged_folder(database.parent) as new:
                env = os.environ | {"PREFECT_HOME": str(new)}
                done = subprocess.run(command, cwd=new, env=env, capture_output=True, text=True)
                if done.returncode:
                    lines = done.stderr.strip().splitlines() or [""]
                    cause = next((line for line in reversed(lines) if "Error" in line), lines[-1])
                    raise InputError(f"Cannot create {database}: {cause.strip()[:300]}")


@contextmanager
def stores_created_meanwhile(*, prefect: bool) -> Iterator[None]:
    """Training takes one core, and this another. An error comes again where a store is needed."""
    with ThreadPoolExecutor() as pool:
        if prefect and not os.environ.get("PREFECT_API_URL"):
            pool.submit(create_prefect_store)
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            pool.submit(create_mlflow_store)
        yield
