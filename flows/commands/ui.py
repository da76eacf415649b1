"""`cmbrl ui`: both servers, until Ctrl-C."""

import argparse
import signal
import time
from contextlib import ExitStack, suppress

from filelock import FileLock, Timeout

from cmbrl.errors import InputError
from cmbrl.flows import servers
from cmbrl.flows.environment import UI_FILE, created_home
from cmbrl.flows.mlflow import Tracker
from cmbrl.flows.prefect import update_links
from cmbrl.storage.files import staged_folder, write_json


def _port(chosen: int | None, usual: int) -> int:
    if chosen is None:
        with suppress(InputError):
            return servers.free_port(usual)
    return servers.free_port(chosen or 0)


def main(args: argparse.Namespace) -> None:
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
        prefect = stack.enter_context(servers.prefect_server(ports[0], ui=True))
        mlflow = stack.enter_context(servers.mlflow_server(ports[1]))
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
