import sqlite3
import sys
from contextlib import closing

import pytest

from cmbrl import InputError
from cmbrl.flows import environment

MIGRATION = """
import os, sqlite3
path = os.environ["PREFECT_SERVER_DATABASE_CONNECTION_URL"].partition(":///")[2]
sqlite3.connect(path).executescript("PRAGMA journal_mode = WAL; CREATE TABLE runs (id)")
{end}
"""


def create(folder, monkeypatch, end):
    command = [sys.executable, "-c", MIGRATION.format(end=end)]
    monkeypatch.setattr(environment, "PYTHON_MODULE", command)
    monkeypatch.setenv("CMBRL_CACHE", str(folder.with_name("cache")))
    monkeypatch.setenv("PREFECT_HOME", str(folder))
    environment.create_prefect_store()


def test_a_migration_that_stops_halfway_leaves_no_database(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"Cannot create .*prefect\.db: stopped"):
        create(tmp_path / "home", monkeypatch, "raise SystemExit('stopped')")
    assert not list(tmp_path.rglob("*.db"))


def test_a_second_project_copies_the_empty_database(tmp_path, monkeypatch):
    create(tmp_path / "first", monkeypatch, "os._exit(0)")
    create(tmp_path / "second", monkeypatch, "raise SystemExit('migrated again')")
    with closing(sqlite3.connect(tmp_path / "second/prefect.db")) as store:
        assert store.execute("SELECT * FROM runs").fetchall() == []
