"""Start, find and stop the Prefect and MLflow servers. Those started here bind to loopback."""

import argparse
import atexit
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from filelock import FileLock, Timeout

from cmbrl.errors import InputError
from cmbrl.flows import environment
from cmbrl.flows.environment import HOST, PYTHON_MODULE, UI_FILE, created_home, prefect_home
from cmbrl.storage.files import staged_folder, write_json

START_SECONDS = 300
ONLY_WITH_UI = (
    *("REGISTER_BLOCKS_ON_START", "MEMOIZE_BLOCK_AUTO_REGISTRATION"),
    *(f"SERVICES_{name}_ENABLED" for name in ("FOREMAN", "LATE_RUNS", "PAUSE_EXPIRATIONS")),
    *(f"SERVICES_{name}_ENABLED" for name in ("REPOSSESSOR", "SCHEDULER", "TRIGGERS")),
)


def answers(url: str, **tls: Any) -> bool:
    """Whether a server's health check responds. One that asks for a password is up too."""
    import requests

    try:
        address = urlsplit(url)
        bare = address._replace(netloc=address.netloc.rpartition("@")[2]).geturl().rstrip("/")
        is_local = address.hostname in (HOST, "localhost")
        direct = {"no_proxy": f"{HOST},localhost"} if is_local else None
        reply = requests.get(f"{bare}/health", timeout=10, proxies=direct, **tls)
    except (OSError, ValueError):
        return False
    return reply.status_code in (200, 401, 403)


def free_port(wanted: int = 0) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, wanted))
        except (OSError, OverflowError) as error:
            raise InputError(f"Cannot listen on port {wanted} ({error}). Choose another.") from None
        return int(probe.getsockname()[1])


class Server:
    """A server process that starts at once, and ends with this one at the latest."""

    def __init__(self, name: str, url: str, arguments: list[str], env: Mapping[str, str]) -> None:
        self.name, self.url, self.log = name, url, created_home() / f"{name.lower()}.log"
        tether = Path(__file__).with_name("tether.py")
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-I", tether, *PYTHON_MODULE, *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, **env},
                start_new_session=True,
            )

    def wait(self) -> str:
        deadline = time.monotonic() + START_SECONDS
        while not answers(self.url):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise InputError(f"The {self.name} server did not start. See {self.log}.")
            time.sleep(0.1)
        return self.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.communicate()


def prefect_server(port: int, *, ui: bool) -> Server:
    url = f"http://{HOST}:{port}/api"
    environment.create_prefect_store()
    arguments = ["prefect", "server", "start", "--host", HOST, "--port", str(port)]
    settings = {
        "PREFECT_HOME": str(prefect_home()),
        "PREFECT_API_URL": url,
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # By default each event of a task is a transaction, and a new flow run waits behind them.
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
        "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "200",
        "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "2",
        # By default any web page may call the API.
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"http://{HOST}:{port},http://localhost:{port}",
    }
    if not ui:  # It only records runs.
        settings |= {f"PREFECT_SERVER_{name}": "false" for name in ONLY_WITH_UI}
    return Server("Prefect", url, [*arguments, "--ui" if ui else "--no-ui"], settings)


def mlflow_server(port: int) -> Server:
    environment.create_mlflow_store()
    arguments = ["mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    store = ["--backend-store-uri", environment.local_mlflow_uri()]
    artifacts = ["--artifacts-destination", str(created_home() / "artifacts")]
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    return Server("MLflow", f"http://{HOST}:{port}", [*arguments, *store, *artifacts], settings)


def running_prefect() -> str | None:
    """Find the server of PREFECT_API_URL, of `cmbrl ui`, or of the user's Prefect profile."""
    if url := os.environ.get("PREFECT_API_URL") or environment.ui_address("prefect"):
        return url
    # Prefect takes seconds to import, so it is asked only if there is a file of profiles.
    usual = Path(os.environ.get("PREFECT_HOME", "~/.prefect"), "profiles.toml")
    if not Path(os.environ.get("PREFECT_PROFILES_PATH", usual)).expanduser().is_file():
        return None
    from prefect.settings import get_current_settings

    from cmbrl.flows.prefect import is_up

    url = get_current_settings().api.url
    return url if url and is_up(url) else None


def prefect_address() -> str:
    """Find a server that is up, or else start a temporary one and wait for it."""
    return running_prefect() or _temporary_prefect(prefect_home()).wait()


@cache
def _temporary_prefect(_home: Path) -> Server:
    """It lasts until Python exits. Just before that, Prefect's client sends it what is left."""
    server = prefect_server(free_port(), ui=False)
    atexit.register(server.__exit__)
    return server


def check_configured_servers() -> None:
    """Refuse to start if a variable names a server that does not answer."""
    setting = os.environ.get
    if url := setting("PREFECT_API_URL"):
        from cmbrl.flows.prefect import is_up

        if not is_up(url):
            raise _no_server("PREFECT_API_URL", " check its certificate and your key,")
    if (url := setting("MLFLOW_TRACKING_URI", "")).startswith("http"):
        insecure = setting("MLFLOW_TRACKING_INSECURE_TLS", "").lower() in ("1", "true")
        verify = not insecure and (setting("MLFLOW_TRACKING_SERVER_CERT_PATH") or True)
        if not answers(url, verify=verify, cert=setting("MLFLOW_TRACKING_CLIENT_CERT_PATH")):
            raise _no_server("MLFLOW_TRACKING_URI", " check its certificate,")


def _no_server(variable: str, advice_for_https: str) -> InputError:
    url = os.environ[variable]
    advice = advice_for_https if url.startswith("https") else ""
    return InputError(
        f"No server answers at {url.rpartition('@')[2]}, which {variable} names. "
        f"Start it,{advice} or unset {variable}."
    )


def ui(args: argparse.Namespace) -> None:
    """`cmbrl ui`: both servers, until Ctrl-C."""
    from cmbrl.flows.mlflow import Tracker
    from cmbrl.flows.prefect import update_links

    home = created_home()
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        try:
            stack.enter_context(FileLock(home / "ui.lock", timeout=1))
        except Timeout:
            raise InputError(f"`cmbrl ui` is already running for {home}.") from None
        (home / UI_FILE).unlink(missing_ok=True)
        ports = _port(args.prefect_port, 4200), _port(args.mlflow_port, 5000)
        print("Starting Prefect and MLflow...", flush=True)
        prefect = stack.enter_context(prefect_server(ports[0], ui=True))
        mlflow = stack.enter_context(mlflow_server(ports[1]))
        page = Tracker(local=True).page()
        addresses = {"prefect": prefect.wait(), "mlflow": mlflow.wait()}
        update_links(prefect.url, mlflow.url)
        with staged_folder(home) as new:
            write_json(new / UI_FILE, addresses)
        stack.callback((home / UI_FILE).unlink)
        print(f"Prefect: {prefect.url.removesuffix('/api')}\nMLflow:  {mlflow.url}{page}")
        print("Runs and sweeps started in this folder report here. Ctrl-C stops both.", flush=True)
        while True:
            for server in (prefect, mlflow):
                if server.process.poll() is not None:
                    raise InputError(f"The {server.name} server stopped. See {server.log}.")
            time.sleep(0.5)
    print("Stopped.")


def _port(chosen: int | None, usual: int) -> int:
    if chosen is None:
        with suppress(InputError):
            return free_port(usual)
    return free_port(chosen or 0)
