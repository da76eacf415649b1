import io
import json
import os
import signal
import subprocess
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from unittest import mock

import pytest

from cmbrl.flows.cli import main
from cmbrl.flows.servers import answers, free_port
from tests.support import CMBRL, program, wait_until


@contextmanager
def started(*command, **options):
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_here(*command, status=0, cwd=".", **environment):
    """Like `call` for a command of cmbrl's, without the seconds that a new process takes."""
    output, handler = io.StringIO(), signal.getsignal(signal.SIGTERM)
    with mock.patch.dict(os.environ, environment), chdir(cwd), ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, handler)
        stack.enter_context(redirect_stdout(output))
        stack.enter_context(redirect_stderr(output))
        found = main([str(part) for part in command[len(CMBRL) :]])
    assert found == status, output.getvalue()
    return output.getvalue()


@pytest.fixture
def start():
    """Starts a command in the background, and kills it with its children after the test."""
    with ExitStack() as stack:
        yield lambda *command, **options: stack.enter_context(started(*command, **options))


@pytest.fixture(scope="session")
def _servers(tmp_path_factory):
    from tests.flows.stores import deliver_events

    home = tmp_path_factory.mktemp("ui")
    places = {"CMBRL_HOME": str(home), "PREFECT_HOME": str(home / "prefect")}
    ports = [f"--{name}-port={free_port()}" for name in ("prefect", "mlflow")]
    with started(*CMBRL, "ui", *ports, env=os.environ | places) as process:
        wait_until(lambda: (home / "ui.json").exists() or process.poll() is not None)
        addresses = json.loads((home / "ui.json").read_bytes())
        yield places, addresses
        deliver_events()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert not any(map(answers, addresses.values()))


@pytest.fixture(scope="module")
def ui(_servers):
    """The addresses of one `cmbrl ui`, which this module's commands find by themselves."""
    from tests.flows.stores import deliver_events

    deliver_events()  # Prefect would go on sending tasks to a server that an earlier test used.
    with mock.patch.dict(os.environ, _servers[0]):
        yield _servers[1]


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        yield browser.new_page(viewport={"width": 1400, "height": 900})
        browser.close()
