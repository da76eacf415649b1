import pytest

from cmbrl import InputError
from cmbrl.flows import stores


def test_a_migration_that_stops_halfway_leaves_no_database(tmp_path, monkeypatch):
    monkeypatch.setenv("CMBRL_HOME", str(tmp_path))
    monkeypatch.setattr(stores, "_MLFLOW", "open('mlflow.db', 'w'); raise SystemExit('stopped')")
    with pytest.raises(InputError, match=r"Cannot create .*mlflow\.db: stopped"):
        stores.create_mlflow_store()
    assert not (tmp_path / "mlflow.db").exists()
