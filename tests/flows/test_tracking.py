"""Models and metrics in a real MLflow store, and the health check against real TLS."""

import http.server
import json
import os
import re
import shutil
import ssl
import sys
import threading
from dataclasses import replace

import httpx2
import mlflow
import numpy as np
import pandas as pd
import pytest

from cmbrl import CMBRLClassifier, InputError
from cmbrl.flows import servers
from cmbrl.flows.mlflow import Tracker
from cmbrl.flows.tracking import RunRecord, log_run
from tests.flows.stores import children
from tests.support import (
    call,
    local_store_named,
    mixed_table,
    program,
    wait_until,
    write_extensions,
    write_images,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def logged(model, folder):
    """The address of the model in MLflow."""
    model.save(folder / "model")
    return f"runs:/{log_run(RunRecord('test', {}, model=folder / 'model')).id}/model"


def loaded(address):
    with local_store_named():
        return mlflow.pyfunc.load_model(address)


def test_logging_a_model_does_not_choose_the_store_of_later_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logged(CMBRLClassifier("linear").fit([[0.0], [1.0]] * 10, [0, 1] * 10), tmp_path)
    assert "MLFLOW_TRACKING_URI" not in os.environ
    assert os.listdir() == ["model"]


def test_a_model_is_listed_under_a_name_that_mlflow_allows(tmp_path):
    CMBRLClassifier("linear").fit([[0.0], [1.0]] * 10, [0, 1] * 10).save(tmp_path / "model")
    tracker = Tracker()
    name = """St. Mary's "A/B": own:Net, 5%"""
    run_id = tracker.log(RunRecord(name, {}, model=tmp_path / "model")).id
    (output,) = tracker.client.get_run(run_id).outputs.model_outputs
    listed = tracker.client.get_logged_model(output.model_id)
    assert listed.name == "St_ Mary_s _A_B_, own_Net, 5_"


def test_long_names_and_values_are_cut_to_what_postgresql_takes():
    name, long = f"east: {'x' * 300}, seed 7", "y\0" * 5_000
    run_id, _ = (tracker := Tracker()).log(RunRecord(name, {"k" * 300: long}, tags={"error": long}))
    run = tracker.client.get_run(run_id)
    assert re.fullmatch("east: x+…x+, seed 7", run.info.run_name)
    assert max(map(len, [run.info.run_name, *run.data.params])) <= 250
    values = [*run.data.params.values(), *run.data.tags.values()]
    assert all(len(value) <= 5_000 and "\0" not in value for value in values)


def test_the_same_results_are_logged_once_and_others_get_a_run_of_their_own(tmp_path):
    record = RunRecord(tmp_path.name, {}, files={"metrics.json": b"1"})
    first = log_run(record)
    assert log_run(replace(record, seconds=3)) == first
    assert log_run(replace(record, files={"metrics.json": b"2"})).id != first.id


@pytest.mark.parametrize(("error", "status"), [(OSError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_a_run_that_was_cut_off_is_replaced_with_its_children(error, status, tmp_path, monkeypatch):
    def cut_off(*_):
        raise error

    parent, client = log_run(RunRecord(tmp_path.name, {})).id, Tracker().client
    phases = [RunRecord("first", {}), RunRecord("second", {}, files={"file": b""})]
    record = RunRecord("cell", {}, children=phases)
    with monkeypatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, "log_artifacts", cut_off)
        with pytest.raises(error):
            Tracker().log(record, parent)
    (broken,) = children(client, parent)
    assert broken.info.status == status
    whole = Tracker().log(record, parent).id
    assert [run.info.run_id for run in children(client, parent)] == [whole]
    assert [len(children(client, run)) for run in (broken.info.run_id, whole)] == [0, 2]


def test_a_store_that_cannot_be_written_costs_only_a_warning(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CMBRL_HOME", str(tmp_path / "file"))
    assert log_run(RunRecord("test", {})) is None
    assert "saved, but not in MLflow" in capsys.readouterr().err


def test_keys_with_any_names_get_a_metric_each():
    tracker, names = Tracker(), ["東京", "大阪", "A+", "A*", "A_", "flip-0.9"]
    scores = {name: {"accuracy": number} for number, name in enumerate(names)}
    run_id = tracker.log(RunRecord("any names", {}, metrics={"per_domain": scores})).id
    found = tracker.client.get_run(run_id).data.metrics
    assert sorted(found.values()) == [0, 1, 2, 3, 4, 5]
    assert (found["per_domain_東京_accuracy"], found["per_domain_flip-0_9_accuracy"]) == (0, 5)


@pytest.mark.parametrize("kind", ["table", "array", "images"])
def test_a_logged_model_has_a_signature_that_its_inputs_pass(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("CMBRL_IMAGE_FOLDER", str(tmp_path))
    x, y, params = mixed_table(60, 0)
    if kind == "array":
        x, params = np.random.default_rng(0).random((60, 4, 4), dtype="float32"), {}
    if kind == "images":
        x = [str(path) for path in write_images(tmp_path, each=10).rglob("*.png")]
        params = {"images.backbone": "none"}
    model = CMBRLClassifier("linear", params=params).fit(x, y)
    served = loaded(logged(model, tmp_path))
    found = served.predict(pd.DataFrame({"path": x}) if kind == "images" else x)
    assert served.metadata.signature.outputs.input_names() == list(found)
    assert found["probability_yes"].tolist() == pytest.approx(model.predict_proba(x)[:, 1])


@pytest.mark.slow
def test_a_moved_store_logs_to_its_new_place_and_says_how_to_reach_old_files(
    tmp_path, monkeypatch, capsys
):
    old, new = tmp_path / "old näme", tmp_path / "new"
    monkeypatch.setenv("CMBRL_HOME", str(old))
    model = CMBRLClassifier("linear").fit([[0.0], [1.0]] * 10, [0, 1] * 10)
    before = logged(model, tmp_path)
    old.rename(new)
    monkeypatch.setenv("CMBRL_HOME", str(new))
    after = logged(model, tmp_path)
    assert f"only if {old} is a link to {new}" in capsys.readouterr().err
    assert loaded(after).predict(np.ones((1, 1)))["prediction"].tolist() == [1]
    assert not old.exists()
    old.symlink_to(new)
    assert loaded(before).predict(np.ones((1, 1)))["prediction"].tolist() == [1]


@pytest.mark.slow
def test_a_logged_model_is_served_in_a_fresh_environment(start, tmp_path, monkeypatch):
    """It has the user's own learner, and the environment only the model's requirements."""
    (own := tmp_path / "own").mkdir()
    write_extensions(own)
    monkeypatch.syspath_prepend(own)
    x, y, params = mixed_table(200, 0)
    model = CMBRLClassifier("my_learner:DomainBalanced", params=params).fit(
        x, y, np.arange(200) % 2
    )
    address = logged(model, tmp_path)
    with local_store_named():
        copy = mlflow.artifacts.download_artifacts(address, dst_path=tmp_path / "copy")
    shutil.rmtree(own)
    uv, fresh = os.environ.get("UV") or program("uv"), tmp_path / "fresh"
    call(uv, "venv", "--python", sys.executable, fresh, cwd=tmp_path)
    call(uv, "pip", "install", "--python", fresh, "-r", f"{copy}/requirements.txt", cwd=tmp_path)
    assert "No module named" in call(
        fresh / "bin/python", "-c", "import cmbrl", cwd=tmp_path, status=1
    )

    port, path = servers.free_port(), os.pathsep.join([str(fresh / "bin"), os.defpath])
    serve = ["models", "serve", "-m", copy, "--env-manager=local", f"--port={port}"]
    server = start(fresh / "bin/mlflow", *serve, cwd=tmp_path, env=os.environ | {"PATH": path})
    wait_until(lambda: servers.answers(f"http://127.0.0.1:{port}") or server.poll() is not None)
    new = mixed_table(12, 1)[0]
    new = new.mask(np.random.default_rng(0).random(new.shape) < 0.1)
    for rows in (new, new[:1], new[5:7]):
        records = rows.to_json(orient="records", date_format="iso")
        body = {"dataframe_records": json.loads(records)}
        reply = httpx2.post(
            f"http://127.0.0.1:{port}/invocations", json=body, trust_env=False, timeout=60
        )
        assert reply.is_success, reply.text
        served = [row["probability_yes"] for row in reply.json()["predictions"]]
        assert served == pytest.approx(model.predict_proba(rows)[:, 1], abs=1e-6)


@pytest.fixture
def private_server(tmp_path):
    """A health check behind a self-signed certificate, which it also asks of its clients."""
    pem, (key, certificate) = tmp_path / "both.pem", (tmp_path / "key.pem", tmp_path / "cert.pem")
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    files = ["-keyout", key, "-out", certificate]
    call(program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files)
    pem.write_text(key.read_text() + certificate.read_text())
    (tmp_path / "health").write_text("OK")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(pem)
    context.verify_mode = ssl.CERT_REQUIRED

    def handler(*arguments):
        return http.server.SimpleHTTPRequestHandler(*arguments, directory=tmp_path)

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"https://localhost:{server.server_port}", str(pem)
        server.shutdown()


@pytest.mark.parametrize("setting", ["SERVER_CERT_PATH", "INSECURE_TLS"])
def test_the_health_check_takes_the_clients_certificates(setting, private_server, monkeypatch):
    url, pem = private_server
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    for name in (setting, "CLIENT_CERT_PATH"):
        with pytest.raises(InputError, match="check its certificate"):
            servers.check_configured_servers()
        monkeypatch.setenv(f"MLFLOW_TRACKING_{name}", "true" if name == "INSECURE_TLS" else pem)
    servers.check_configured_servers()
