"""Create the local Prefect and MLflow databases, each whole or not at all.

Their migrations take many seconds, crash if two processes run them, and cannot resume after a kill.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from cmbrl.errors import InputError
from cmbrl.files import staged_folder
from cmbrl.flows.environment import created_home
from cmbrl.flows.garbage import module_command

_MLFLOW = """
import sys
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
SqlAlchemyStore("sqlite:///mlflow.db", sys.argv[1])
"""


def create_prefect_store() -> None:
    database = Path(os.environ["PREFECT_HOME"], "prefect.db")
    _create(database, module_command("prefect", "server", "database", "upgrade", "--yes"))


def create_mlflow_store() -> None:
    artifacts = (created_home() / "artifacts").as_uri()
    _create(created_home() / "mlflow.db", [sys.executable, "-c", _MLFLOW, artifacts])


def _create(database: Path, command: list[str]) -> None:
    with FileLock(created_home() / f"{database.name}.lock"):
        if not database.exists():
            database.parent.mkdir(parents=True, exist_ok=True)
            with staged_folder(database.parent) as new:
                env = os.environ | {"PREFECT_HOME": str(new)}
                done = subprocess.run(command, cwd=new, env=env, capture_output=True, text=True)
                if done.returncode:
                    raise InputError(f"Cannot create {database}: {done.stderr.strip()[-300:]}")


@contextmanager
def stores_created_meanwhile(*, prefect: bool) -> Iterator[None]:
    """Training takes one core, and this another. An error comes again where a store is needed."""
    with ThreadPoolExecutor() as pool:
        if prefect and not os.environ.get("PREFECT_API_URL"):
            pool.submit(create_prefect_store)
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            pool.submit(create_mlflow_store)
        yield
