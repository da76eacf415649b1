"""The services of docker/compose.yaml, with its commands, as plain processes on loopback."""

import multiprocessing
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import dask.config
import pandas as pd
import pytest
import torch
from distributed import Client, LocalCluster
from ruamel.yaml import YAML

from cmbrl import CMBRLClassifier, load
from cmbrl.flows.servers import free_port
from cmbrl.flows.sweep import executors
from cmbrl.flows.sweep.executors import DIED, dask_client, endings
from tests.flows.stores import finished_cells, mlflow_client, prefect_items
from tests.support import (
    CMBRL,
    PROJECT,
    QUICK,
    QUICK_OPTIONS,
    ROLE_OPTIONS,
    call,
    hospital_table,
    program,
    wait_until,
)

COMPOSE = PROJECT / "docker" / "compose.yaml"
PASSWORD = "a p@ss/word"


def test_the_compose_file_publishes_on_loopback_only_and_checks_every_service():
    services = YAML(typ="safe").load(COMPOSE)["services"]
    assert [port for s in services.values() for port in s.get("ports", [])] == [
        "127.0.0.1:4200:4200",
        "127.0.0.1:5000:5000",
    ]
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["cmbrl"]
    assert services["postgres"]["environment"]["POSTGRES_PASSWORD"].startswith(
        "${POSTGRES_PASSWORD:?"
    )
    workers = re.findall(r"dask worker .*", (PROJECT / "docs/sweeps.md").read_text())
    assert ["--memory-limit 0" in command for command in workers] == [True, True]
    (build,) = [service["build"] for service in services.values() if "build" in service]
    assert "\nUSER 1000\n" in (COMPOSE.parent / build["context"] / build["dockerfile"]).read_text()


@pytest.mark.slow
def test_a_scheduler_that_is_down_is_named(hospitals):
    options = [
        *ROLE_OPTIONS,
        f"--scheduler=tcp://127.0.0.1:{free_port()}",
        "--out",
        hospitals.with_name("out"),
    ]
    assert "No Dask scheduler answers" in call(*CMBRL, "sweep", hospitals, *options, status=2)


@pytest.fixture
def services(tmp_path):
    """Every host becomes loopback, every port a free one, and every volume a folder."""
    text = re.sub(
        r"\b(0\.0\.0\.0|(postgres|prefect|mlflow|scheduler)(?=:\d{4}))",
        "127.0.0.1",
        COMPOSE.read_text(),
    )
    for port in (4200, 5000, 5432, 8786, 8787, 8788):
        text = re.sub(rf"\b{port}\b", str(free_port()), text)
    text = re.sub(r"(?<=[= ])/(work|artifacts)\b", rf"{tmp_path}/\1", text)
    return YAML(typ="safe").load(re.sub(r"\$\{POSTGRES_PASSWORD.*}", PASSWORD, text))["services"]


@pytest.fixture
def postgres(services):
    """As its image sets it up. PostgreSQL does not run as root."""
    binaries = Path(program("initdb", *Path("/usr/lib/postgresql").glob("*/bin"))).resolve().parent
    port = services["postgres"]["healthcheck"]["test"][3].removeprefix("--port=")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        Path(folder, "password").write_text(PASSWORD)

        def run(name, *arguments, **options):
            user, env = (
                "nobody" if os.geteuid() == 0 else None,
                os.environ | {"PGPASSWORD": PASSWORD},
            )
            subprocess.run(
                [binaries / name, *arguments], cwd=folder, user=user, env=env, check=True, **options
            )

        run(
            "initdb",
            "data",
            "--username=cmbrl",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            "--no-locale",
        )
        run(
            "pg_ctl",
            "start",
            "-D",
            "data",
            "-l",
            "log",
            "-o",
            f"-h 127.0.0.1 -p {port} -k {folder}",
        )
        try:
            run(*services["postgres"]["healthcheck"]["test"][1:])
            script = COMPOSE.with_name("databases.sql").read_bytes()
            run("psql", "-h", "127.0.0.1", "-p", port, "-U", "cmbrl", "postgres", input=script)
            yield
        finally:
            run("pg_ctl", "stop", "-D", "data", "-m", "immediate")


@pytest.mark.slow
def test_a_sweep_runs_through_the_services_and_survives_a_killed_worker(
    services, postgres, start, hospitals, tmp_path
):
    def environment(name):
        own = {"PREFECT_HOME": str(tmp_path / name), "no_proxy": "127.0.0.1"}
        return os.environ | services[name].get("environment", {}) | own

    def healthy(name):
        check = services[name]["healthcheck"]["test"][1:]
        return not subprocess.run(check, env=environment(name), capture_output=True).returncode

    for name in ("prefect", "mlflow", "scheduler"):
        start(*services[name]["command"], env=environment(name), cwd=tmp_path)
    # Containers have a port each. Here the second worker takes any free one.
    command, address = services["worker"]["command"], services["worker"]["command"][2]
    for options in ([], ["--dashboard-address=127.0.0.1:0"]):
        start(
            *command,
            "--host=127.0.0.1",
            "--resources=GPU=1",
            *options,
            env=environment("worker"),
            cwd=tmp_path,
        )
    for name in ("prefect", "mlflow", "scheduler", "worker"):
        wait_until(lambda name=name: healthy(name), pause=1)

    out, settings = tmp_path / "sweep", {"latent.encoder": "x", "latent.steps": 300}
    options = [
        *ROLE_OPTIONS,
        *QUICK_OPTIONS,
        *(f"--set={key}={value}" for key, value in settings.items()),
    ]
    with Client(address, set_as_default=False) as cluster:
        cluster.wait_for_workers(2, timeout=120)
        pids = cluster.run(os.getpid)
        sweep = start(
            *services["cmbrl"]["entrypoint"],
            "sweep",
            hospitals,
            *options,
            "--methods=cmbrl",
            "--no-references",
            "--seeds=2",
            f"--scheduler={address}",
            f"--out={out}",
            env=environment("cmbrl"),
            cwd=tmp_path,
        )
        wait_until(lambda: list(out.glob("work/unfinished/train_vae-*")))
        busy = [worker for worker, tasks in cluster.processing().items() if tasks]
        assert any(
            cluster.run(
                lambda dask_worker: dask_worker.state.available_resources["GPU"] == 0
            ).values()
        )
        os.kill(pids[busy[0]], signal.SIGKILL)
        assert sweep.wait(600) == 0

    table, urls = pd.read_csv(out / "results.csv"), services["cmbrl"]["environment"]
    assert len(finished_cells(out)) == len(table) == 6
    client = mlflow_client(urls["MLFLOW_TRACKING_URI"])
    assert {client.get_run(run).info.status for run in table["mlflow_run_id"]} == {"FINISHED"}
    names = {run["name"] for run in prefect_items(urls["PREFECT_API_URL"], "flow_runs")}
    assert {"east: cmbrl, seed 0", "south: cmbrl, seed 1"} <= names
    seen = hospital_table().query("hospital != 'east'")
    x = seen.drop(columns=["hospital", "disease"])
    local = CMBRLClassifier(params=QUICK | settings, random_state=0).fit(
        x, seen["disease"], seen["hospital"]
    )
    assert (load(out / table["model"][0]).predict_proba(x) == local.predict_proba(x)).all()


@pytest.mark.slow
def test_local_workers_share_the_cores_and_keep_the_usual_allocator(monkeypatch):
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)
    with dask_client(2, None) as client:
        assert not any(client.run(lambda: multiprocessing.current_process().daemon).values())
        found = client.run(lambda: (torch.get_num_threads(), os.getenv("MALLOC_TRIM_THRESHOLD_")))
    assert list(found.values()) == [(max(os.cpu_count() // 2, 1), None)] * 2


@pytest.mark.slow
def test_a_cell_that_kills_its_worker_fails_alone(monkeypatch, tmp_path):
    def attempt(cell, _):
        time.sleep(0.2)
        if cell.name in ("0", "3"):
            os._exit(137)
        return SimpleNamespace(error="")

    monkeypatch.setattr(executors, "attempt", attempt)
    cells = [SimpleNamespace(name=str(number)) for number in range(8)]
    settings = {"temporary-directory": tmp_path, "distributed.scheduler.allowed-failures": 0}
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": "CRITICAL"}
    with (
        dask.config.set(settings),
        LocalCluster(n_workers=2, threads_per_worker=2, **local) as cluster,
        dask_client(1, cluster.scheduler_address) as client,
    ):
        errors = [(cell.name, ending.error) for cell, ending in endings(cells, client, None)]
    assert sorted(errors) == [(cell.name, DIED * (cell.name in "03")) for cell in cells]
